"""The statistics of a clinical paper, from sums alone. No torch is loaded here.

An analysis is a generator. It yields a question, gets the sum of all sites' answers, and in the end
returns its table. The server and each site run the same generator on the same checked sums, so a
request has nothing to tell a site. Start with `questions`.

- `describe`, `glm`, `cox` and `survival` are the four kinds. Each says what its sums reveal.
- `analyses` reads them from a study's file, and runs them side by side.
- `calibration` is the same for a trained classifier's held-out rows.
- They share `moments` and `quartiles`, a model's `design`, `newton`'s method, and the rules for
  small `cells`.
- `chain` makes a study's states of the sums. `server` and `site` are the two sides of it.
"""

from ..._base.extras import require

require("stats", "charset_normalizer", "jinja2", "matplotlib", "pandas", "scipy")
