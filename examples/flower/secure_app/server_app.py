"""The server. SecaggStrategy is the only change from a plain Flower app."""

from pathlib import Path

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import save_file

from secagg.integrations.flower import SecaggStrategy

from .task import make_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    folder = Path(config["folder"])
    strategy = SecaggStrategy(
        FedAvg(min_train_nodes=config["sites"], fraction_evaluate=0),
        identity=folder / "server.key",
        terms=folder / "federation.terms",
        bits=16,
        train_metrics=["loss"],
    )

    def save(round: int, arrays: ArrayRecord) -> None:
        save_file(arrays.to_torch_state_dict(), folder / f"round-{round}.safetensors")

    initial = ArrayRecord(make_model().state_dict())
    strategy.start(grid, initial, num_rounds=config["rounds"], evaluate_fn=save)
