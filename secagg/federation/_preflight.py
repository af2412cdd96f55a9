"""What the sites' greetings show of a study's set-up, before any of them has read a row."""

import logging
from collections.abc import Mapping, Sequence

from .._base.errors import RuleError, UsageError
from .._link.messages import Hello
from ..training._api import POOLED_AUC, needs_sums

log = logging.getLogger("secagg.federation")


def check_functions(hellos: Mapping[str, Hello], functions: Sequence[str]) -> None:
    """Refuse unless every site has the strategy's node functions, and allows their sums."""
    for name, hello in hellos.items():
        for function in functions:
            family = function.partition("/")[0]
            if function not in hello.functions:
                raise UsageError(
                    f"site {name!r} lacks the strategy's node function {function!r}; have its "
                    "operator pass it in StudySite(functions=[...])"
                )
            if hello.sums is not None and not {function, family} & set(hello.sums):
                raise UsageError(
                    f"the rules of site {name!r} do not allow the strategy's sum {function!r}; "
                    f'have its operator add "{family}" to "sums" in the site\'s file'
                )


def check_metrics(hellos: Mapping[str, Hello], metrics: Sequence[str]) -> None:
    """Refuse the pooled AUC unless every site can send its histograms, and allows that."""
    if not any(map(needs_sums, metrics)):
        return
    instead = "ask for 'roc_auc', the mean of the sites' own AUCs"
    for name, hello in sorted(hellos.items()):
        if hello.newest < 3:
            raise UsageError(
                f"site {name!r} has release 0.2, which cannot send {POOLED_AUC!r}; have its "
                f"operator upgrade, or {instead}"
            )
        if hello.sums is not None and POOLED_AUC not in hello.sums:
            raise UsageError(
                f"the rules of site {name!r} do not allow {POOLED_AUC!r}, which shows each "
                f'held-out row\'s score and label; have its operator add "{POOLED_AUC}" to "sums" '
                f"in the site's file, or {instead}"
            )


def validation_ratio(hellos: Mapping[str, Hello], asked: float, *, is_default: bool) -> float:
    """The ratio to ask the sites for. One with rules refuses any but its own.

    A ratio that the user has chosen stands, so that the sites which differ say so.
    """
    by_ratio: dict[float, list[str]] = {}
    for name, hello in sorted(hellos.items()):
        if hello.validation_ratio is not None:
            by_ratio.setdefault(hello.validation_ratio, []).append(name)
    if not by_ratio or asked in by_ratio:
        return asked
    if is_default and len(by_ratio) == 1:
        (own,) = by_ratio
        log.info("taking validation_ratio=%g from the sites' rules", own)
        return own
    held = "; ".join(f"{ratio:g} at {', '.join(names)}" for ratio, names in by_ratio.items())
    raise RuleError(
        f"the study has validation_ratio={asked:g}, and the sites' rules have {held}. All must be "
        'the same: change args, or "validation_ratio" in the sites\' files'
    )
