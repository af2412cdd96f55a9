"""A pinned study that trains. Importing anything here loads torch."""

from ..._base.extras import require

require("federation", "torch", "sklearn", "pandas", "matplotlib", "jinja2")
