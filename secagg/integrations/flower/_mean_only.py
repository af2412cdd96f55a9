"""Which of Flower's strategies can work from the weighted mean alone."""

from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from ..._base.errors import UsageError

_MEAN_ONLY = (flower.FedAvg, flower.FedAvgM, flower.FedAdagrad, flower.FedAdam, flower.FedYogi)
_NEEDS: dict[type[flower.Strategy], str] = {
    flower.FedMedian: "takes the median of the updates",
    flower.FedTrimmedAvg: "sorts the updates to trim them",
    flower.MultiKrum: "compares the updates with each other",
    flower.Bulyan: "compares the updates with each other",
    flower.QFedAvg: "weighs each update by its own loss and norm",
    flower.FedXgbBagging: "joins each site's trees",
    flower.FedXgbCyclic: "takes one site's trees",
    flower.DifferentialPrivacyServerSideFixedClipping: "clips each update",
    flower.DifferentialPrivacyServerSideAdaptiveClipping: "clips each update",
    flower.DifferentialPrivacyClientSideAdaptiveClipping: "reads whether each update was clipped",
}


def check_mean_only(strategy: flower.Strategy, *, vouched: bool) -> None:
    """Refuse a strategy that, given the mean as its one reply, might do something else."""
    name = type(strategy).__name__
    if not isinstance(strategy, flower.Strategy):
        raise UsageError(f"expected a flwr.serverapp.strategy.Strategy, not a {name}")
    for kind, need in _NEEDS.items():
        if isinstance(strategy, kind):
            raise UsageError(
                f"{name} {need}, but secure aggregation reveals only their weighted mean; "
                "use a strategy such as FedAvg, FedAvgM, FedProx or FedAdam"
            )
    if isinstance(strategy, flower.DifferentialPrivacyClientSideFixedClipping):
        raise UsageError(
            f"{name} counts the replies; leave it out, and give SecaggStrategy "
            "noise=secagg.Noise(multiplier, clip_norm)"
        )
    known = (
        isinstance(strategy, flower.FedAvg)
        and type(strategy).aggregate_train in [kind.aggregate_train for kind in _MEAN_ONLY]
        and type(strategy).aggregate_evaluate is flower.FedAvg.aggregate_evaluate
        and strategy.train_metrics_aggr_fn is aggregate_metricrecords
        and strategy.evaluate_metrics_aggr_fn is aggregate_metricrecords
    )
    if not (known or vouched):
        raise UsageError(
            f"this {name} aggregates in its own way, and would get one reply that holds the "
            "weighted mean; if that is all that it needs, pass needs_only_mean=True"
        )


def has_own_start(strategy: flower.Strategy) -> bool:
    return type(strategy).start is not flower.Strategy.start
