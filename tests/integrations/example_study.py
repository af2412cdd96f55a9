"""examples/study, and the models that it makes in one process."""

import importlib
import sys

import pytest
from integrations.processes import EXAMPLES
from safetensors.numpy import load_file

FOLDER = EXAMPLES / "study"


def load(module):
    """Import one of the example's modules, and leave no trace that another test could meet."""
    names = [path.stem for path in FOLDER.glob("*.py")]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER)
        for name in names:
            patch.delitem(sys.modules, name, raising=False)
        try:
            return importlib.import_module(module)
        finally:
            for name in names:
                sys.modules.pop(name, None)


def model_in_one_process(study, folder, rounds, absent=()):
    """A second call on `folder` goes on from the first."""
    if not folder.exists():
        study.set_up(folder)
    sites = study.sites_in_this_process(folder)
    sites.addresses = lambda: [name for name in study.SITES if name not in absent]
    study.run_study(sites, folder / "run", rounds)
    return folder / "run/last.safetensors"


def assert_same_model(path, expected_path):
    """To within float32's rounding of each tensor's largest value."""
    model, expected = load_file(path), load_file(expected_path)
    assert model.keys() == expected.keys()
    for name, tensor in expected.items():
        assert abs(model[name] - tensor).max() <= 2**-22 * abs(tensor).max(), name
