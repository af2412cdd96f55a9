"""A server that notes the time and the bytes on its interface, first and after each round."""

import json
import time
from pathlib import Path

import psutil
from flwr.app import Array, ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from safetensors.numpy import load_file, save_file

from secagg.integrations.flower import SecaggStrategy

app = ServerApp()


@app.main()
def main(grid, context):
    config, marks = context.run_config, []
    folder, sites = Path(config["folder"]), config["sites"]
    strategy = FedAvg(min_train_nodes=sites, min_evaluate_nodes=sites)
    if config["secure"]:
        strategy = SecaggStrategy(
            strategy,
            identity=folder / "server.key",
            terms=folder / "terms",
            bits=16,
            evaluate_metrics=["size"],
        )

    def mark(round, arrays):
        counters = psutil.net_io_counters(pernic=True)["veth0"]
        marks.append([time.monotonic(), counters.bytes_sent + counters.bytes_recv])

    while len(list(grid.get_node_ids())) < sites:
        time.sleep(0.2)
    model = load_file(folder / "model.safetensors")
    arrays = ArrayRecord({name: Array(values) for name, values in model.items()})
    result = strategy.start(grid, arrays, config["rounds"], evaluate_fn=mark)
    last = {name: array.numpy() for name, array in result.arrays.items()}
    save_file(last, folder / "last.safetensors")
    scores = [metrics["size"] for metrics in result.evaluate_metrics_clientapp.values()]
    (folder / "marks.json").write_text(json.dumps({"marks": marks, "scores": scores}))
