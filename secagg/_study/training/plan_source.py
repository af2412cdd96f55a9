"""A study's plan, from the bytes of its file."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import decode_source

from ..._base.errors import UsageError
from ..._base.openssl import new_sha256
from ...training import TrainingPlan
from ...training._plans.registry import importable, run_source
from ..tables.plans import TablePlan, with_table_rows
from .settings import Training


def plan_digest(source: bytes) -> str:
    return new_sha256(source).hexdigest()


@contextmanager
def plan_class(training: Training, source: bytes | None) -> Iterator[type[TrainingPlan]]:
    """Run the source, which the caller has compared with the terms. Use the class inside the block.

    The file's folder is not searched for modules, since the terms cover only the file.
    """
    if training.plan is None or source is None:
        yield TablePlan
        return
    path, name = training.plan
    try:
        code = decode_source(source)
        found = getattr(run_source(code), name, None)
    except Exception as error:
        raise UsageError(
            f"cannot run {path}: {type(error).__name__}: {error}. A study's plan is one file, and "
            "imports only what is installed"
        ) from error
    if not (isinstance(found, type) and issubclass(found, TrainingPlan)):
        raise UsageError(f"{path} defines no subclass of TrainingPlan named {name}")
    with importable(code):
        yield found if training.label is None else with_table_rows(found)
