"""A small 3D segmentation study, with terms and rules, run here in one process.

    python examples/study/study.py FOLDER

`run_study` takes its sites from anywhere: Flower and NVFlare run it unchanged.
"""

import argparse
import json
import sys
from pathlib import Path

from plan import Segmenter
from volumes import SCANS, scans, site_data

from secagg import Identity, SecaggError, Terms
from secagg.federation import Experiment, RemoteSites, StudySite, write_subject_predictions
from secagg.training import TrainingArgs

SITES = tuple(SCANS)
# Each run has fresh keys, and a round survives the loss of one site.
TERMS = {"handshake": True, "threshold": 2 / 3, "min_nodes": 3}
TERMS_FILE = "federation.terms"
RULES = {"validation_ratio": 0.2, "sums": ["clipped"]}
METRICS = ["dice(label=[1, 2])", "dice(label=2)", "hausdorff95(label=[1, 2])"]


def set_up(folder):
    """Make the keys, the terms and the sites' files.

    A real site makes its own key, and accepts the terms itself: see docs/guides/sites.md.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    identities = {name: Identity.generate(name) for name in (*SITES, "server")}
    for name, identity in identities.items():
        identity.save(folder / f"{name}.key")
        identity.public.save(folder / f"{name}.pub")
    terms = Terms([identities[name].public for name in SITES], identities["server"].public, **TERMS)
    terms.save(folder / TERMS_FILE)
    for name in SITES:
        own = {"version": 2, "identity": f"{name}.key", "state": f"{name}-state"}
        settings = {**own, "terms": terms.fingerprint, **RULES}
        (folder / f"{name}.json").write_text(json.dumps(settings, indent=2))


def open_site(folder, name):
    """What runs on a site's machine."""
    return StudySite(Path(folder, f"{name}.json"), site_data(name), plans=[Segmenter])


def keys(folder):
    """The server's two files: its own key, and the terms, which hold the sites' public keys."""
    return {"identity": Path(folder, "server.key"), "terms": Path(folder, TERMS_FILE)}


def run_study(sites, out, rounds=3):
    """What runs on the server. It goes on from the checkpoint in `out`, if there is one."""
    args = TrainingArgs(
        epochs=4, batch_size=4, validation_ratio=RULES["validation_ratio"], metrics=METRICS
    )
    # The server chooses the limits of this strategy, so the sites warn that they cannot check its
    # models. Under "fedavg" they check every one.
    experiment = Experiment(Segmenter, sites, args=args, strategy="clipped", out=out)
    return experiment.run(rounds, resume=True)


def sites_in_this_process(folder):
    def exchange(messages):
        for name, message in messages.items():
            yield name, open_site(folder, name).handle(message)

    return RemoteSites(exchange, **keys(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the keys, the sites' files and the run")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder
    if not keys(folder)["identity"].exists():
        set_up(folder)
    result = run_study(sites_in_this_process(folder), folder / "run", arguments.rounds)
    print(result.table[[*METRICS, "nodes", "scored_rows"]].round(3).to_string())

    predictions = folder / f"predictions-of-round-{result.best_round}"
    if not predictions.exists():
        subjects = {f"subject{n}": image for n, image in enumerate(scans("new", 2)[0], start=1)}
        write_subject_predictions(Segmenter(), result, subjects, predictions)
    print(f"The best model's segmentations of two new subjects are in {predictions}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, SecaggError) as error:
        sys.exit(f"error: {error}")
