"""The random generators that a plan, its loaders and their datasets hold, as MONAI's transforms do.

A site builds the plan anew in each round. Left alone, such a generator would either repeat its
draws in every round and on every site, or give draws that no resumed run could repeat.
"""

import random
from types import SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader

from ..._torch.seeds import GLOBAL_GENERATORS, Generator
from .plan import STEP_METHODS, TrainingPlan, plan_modules
from .walk import Walk, is_standard

MOST_ITEMS = 1000  # searched in each container: a longer one holds rows, not transforms

_METHODS = (*STEP_METHODS, "__getitem__", "__getitems__", "__iter__")


def held_generators(plan: TrainingPlan, loader: DataLoader[Any]) -> list[Generator]:
    """Those that a step on the loader's batches may draw from, in an order that repeats."""
    walk = Walk(
        [("self", plan), ("loader", loader)],
        lambda value: value is plan or _may_hold_a_generator(value),
        methods=_METHODS,
        own_modules=plan_modules(plan),
        most_items=MOST_ITEMS,
        skips_empty=True,
    )
    found: list[Any] = []
    for _, value in walk.objects:
        # Until it is given one of its own, a MONAI transform draws from that of its class.
        found += vars(value).values() if isinstance(value, type) else [value]
    return list({id(each): each for each in found if _can_be_seeded(each)}.values())


def _may_hold_a_generator(value: Any) -> bool:
    return not is_standard(type(value).__module__) or isinstance(value, SimpleNamespace)


def _can_be_seeded(value: Any) -> bool:
    """The global ones have their own seeding, which gives the caller's states back."""
    if not isinstance(value, Generator) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is each for each in GLOBAL_GENERATORS)
