"""Fuzz one of targets.py under atheris: atheris_main.py TARGET CORPUS [libFuzzer's options]."""

import gc
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path
from types import FunctionType

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))
targets, fuzz_doors = import_module("fuzz.targets"), import_module("fuzz.doors")
program, name, corpus, *options = sys.argv
scratch = tempfile.TemporaryDirectory()
doors = targets.TARGETS[name](Path(scratch.name))

# An editable install bypasses atheris's import hook, so instrument the functions themselves.
for each in gc.get_objects():
    if type(each) is FunctionType and str(each.__module__).startswith("secagg."):
        atheris.instrument_func(each)

for index, seed in enumerate(fuzz_doors.seeds(doors)):
    Path(corpus, f"seed-{index}").write_bytes(seed)
atheris.Setup([program, corpus, *options], partial(fuzz_doors.run, doors))
atheris.Fuzz()
