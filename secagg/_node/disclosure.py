"""The one table of what may leave a site.

The masks hide a site's update, but a server sees more than the sum: whether a site answered, why
not, how long it took, and what it can be made to do next. Each of those can depend on the site's
rows. This module decides, for each kind of site, how much of that the server gets. Other modules
look up their answer here, and none of them asks whether a site has a budget.

There are three kinds of site:

- **Without rules.** It trusts the server to follow the protocol, so it explains itself.
- **With rules.** It assumes that the server lies, and crafts requests to learn from the way in
  which they fail. So it explains only what follows from the request alone, and rations failures.
- **With a budget.** It promises differential privacy, so nothing that the server can see may
  depend on its rows, except through noise. The number of its rows counts as public.

| event                            | without rules      | with rules        | with a budget      |
| -------------------------------- | ------------------ | ----------------- | ------------------ |
| its update                       | masked, or plain   | masked            | masked, with noise |
| a refusal before any row is read | explained          | explained         | explained          |
| a trial of a request             | may read rows      | reads none        | reads none         |
| a failure after rows were read   | explained          | counted           | hidden             |
| metrics                          | zeros if missing   | random if missing | none               |
| times                            | told               | told on success   | never told         |
| stored state                     | the server's pick  | one for the group | also never refused |

A refusal before any row is read depends only on the request and on the site's own settings. Its
reason is therefore always told, with whether it holds for this request or for good. The reasons for
the other cells stand at the values below.

A budget cannot hide everything. A process that dies sends nothing. And DP-SGD's reply holds the
count of rows, so a failure shows if the plan has never read them and the data does not tell it.
"""

from dataclasses import dataclass
from enum import Enum, auto

from .accounting import Cost
from .ledger import Budget
from .rules import Rules

# All that a server hears of a failure that is not explained.
FAILED = "the site failed; the cause is in its own log"


class UpdateLeaves(Enum):
    # The site's own policy decides whether it also answers a plain request.
    MASKED_OR_PLAIN = auto()
    # One plain reply would undo every other rule.
    MASKED = auto()
    # A model can be built so that its update holds one patient's record, and a sum keeps that
    # record intact. Only noise prevents this, so a request without noise is refused.
    WITH_NOISE = auto()


class FailureIs(Enum):
    # The server hears the step, and the reason if it is one of ours that holds nothing private.
    EXPLAINED = auto()
    # The failure spends the round and counts towards `max_failures`, and the server hears only
    # `FAILED`. If failures cost nothing, a server could cause them on purpose, and learn about the
    # rows from which ones occur. The step and the time would each tell how far the rows let it get.
    COUNTED = auto()
    # The site replies as usual, with a change of zero plus noise, and only its own log has the
    # cause. Even one visible failure could show with certainty that some patient exists.
    HIDDEN = auto()


class MetricsAre(Enum):
    # A site that has no score adds zeros, and the mean covers the others.
    ZERO_IF_MISSING = auto()
    # Zeros would let a server shrink the sum: it sends a model that makes every site but one fail
    # or overflow, and reads that one site's score. So a site that should have a score and has none
    # counts a failure, and sends random words for all its metrics. The sum then tells nothing.
    SPOILED_IF_MISSING = auto()
    # Scores get no noise, so the site sends zeros where a request has room for them. It never
    # spoils, as that would be a visible failure.
    WITHHELD = auto()


class StateIs(Enum):
    # The server names any state that the site has kept.
    ANY = auto()
    # The request's digest names the state, and it is the same for the site's whole group.
    # Otherwise a server could repeat a round with one site's state changed, and subtract.
    SHARED = auto()
    # As `SHARED`. What a state holds can depend on the rows, so a state that does not fit a later
    # request is set aside in silence. And DP-SGD never goes on from one that was trained without.
    SHARED_AND_OPAQUE = auto()


@dataclass(frozen=True, kw_only=True)
class Disclosure:
    """One row of the table: what may leave one kind of site."""

    update: UpdateLeaves
    # A trial spends nothing and counts no failure, so a server could repeat it without end.
    trial_reads_rows: bool
    failure: FailureIs
    metrics: MetricsAre
    # Under DP-SGD, the time of a step tells how many rows were in its secret sample.
    tells_times: bool
    state: StateIs


WITHOUT_RULES = Disclosure(
    update=UpdateLeaves.MASKED_OR_PLAIN,
    trial_reads_rows=True,
    failure=FailureIs.EXPLAINED,
    metrics=MetricsAre.ZERO_IF_MISSING,
    tells_times=True,
    state=StateIs.ANY,
)
WITH_RULES = Disclosure(
    update=UpdateLeaves.MASKED,
    trial_reads_rows=False,
    failure=FailureIs.COUNTED,
    metrics=MetricsAre.SPOILED_IF_MISSING,
    tells_times=True,
    state=StateIs.SHARED,
)
WITH_A_BUDGET = Disclosure(
    update=UpdateLeaves.WITH_NOISE,
    trial_reads_rows=False,
    failure=FailureIs.HIDDEN,
    metrics=MetricsAre.WITHHELD,
    tells_times=False,
    state=StateIs.SHARED_AND_OPAQUE,
)


def row_for(*, has_rules: bool, has_budget: bool) -> Disclosure:
    if has_budget:
        return WITH_A_BUDGET
    return WITH_RULES if has_rules else WITHOUT_RULES


def disclosure_of(rules: Rules | None) -> Disclosure:
    return row_for(has_rules=rules is not None, has_budget=isinstance(budget_of(rules), Budget))


class NoBudget:
    """Stands in for the budget of a site that has none. It allows any cost, and has no total."""

    spent = None

    def check(self, cost: Cost) -> None:
        return None

    def debit(self, cost: Cost, purpose: str) -> None:
        return None


def budget_of(rules: Rules | None) -> Budget | NoBudget:
    """What a site's noise is charged to."""
    if rules is None or rules.budget is None:
        return NoBudget()
    return rules.budget
