"""The user's own training plan, from a Python file that they name."""

import os
import runpy
import sys

from .._base.errors import UsageError
from .._base.files import read_file
from .._study.tables.plans import with_table_rows
from ..training import TrainingPlan

_PLAN_MODULE = "secagg_plan"


def load_plan(place: str) -> tuple[type[TrainingPlan], bytes]:
    """Run FILE or FILE:CLASS, and return its plan, with default data hooks, and its source.

    Raises StorageError if the file cannot be read, and UsageError if it fails or has no one plan.
    """
    path, class_name = _path_and_class(place)
    source = read_file(path)
    sys.path.append(os.path.dirname(os.path.abspath(path)))  # for the modules beside it
    try:
        defined = runpy.run_path(path, run_name=_PLAN_MODULE)
    except Exception as error:
        raise UsageError(f"cannot run {path}: {type(error).__name__}: {error}") from error
    plans = {
        name: value
        for name, value in defined.items()
        if isinstance(value, type) and issubclass(value, TrainingPlan)
    }
    if class_name:
        if class_name not in plans:
            raise UsageError(f"{path} defines no subclass of TrainingPlan named {class_name}")
        plan = plans[class_name]
    else:
        own = [name for name in plans if plans[name].__module__ == _PLAN_MODULE]  # not imported
        if not own:
            raise UsageError(f"{path} defines no subclass of TrainingPlan")
        if len(own) > 1:
            raise UsageError(f"{path} defines {', '.join(own)}; choose one with {path}:CLASS")
        plan = plans[own[0]]
    return with_table_rows(plan), source


def _path_and_class(place: str) -> tuple[str, str | None]:
    """A file's own name may hold a colon."""
    path, _, class_name = place.rpartition(":")
    if path and class_name.isidentifier() and not os.path.exists(place):
        return path, class_name
    return place, None
