"""Train on NVFlare's simulator. SecaggRecipe stands where a plain job has FedAvgRecipe."""

import argparse
from pathlib import Path

from nvflare.recipe import SimEnv

from secagg.integrations.nvflare import SecaggRecipe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workspace", type=Path, help="holds the keys, in secure/local/secagg")
args = parser.parse_args()

recipe = SecaggRecipe(
    name="secure",
    model={"class_path": "model.Net"},
    train_script=str(Path(__file__).absolute().with_name("train.py")),
    min_clients=3,
    num_rounds=2,
    terms="federation.terms",
    bits=16,
    metrics=["accuracy"],
)
run = recipe.execute(SimEnv(num_clients=4, workspace_root=str(args.workspace.absolute())))
print(f"the model and the logs are in {run.get_result()}")
