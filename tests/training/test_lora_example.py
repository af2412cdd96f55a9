import ast
import importlib
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/lora.py"


def test_the_example_imports_only_names_that_secagg_has():
    """Running it takes a few seconds, most of them to import transformers."""
    imports = [
        (node.module, each.name)
        for node in ast.walk(ast.parse(EXAMPLE.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("secagg")
        for each in node.names
    ]
    assert imports
    for module, name in imports:
        assert hasattr(importlib.import_module(module), name)


@pytest.mark.long
def test_the_example_trains_an_adapter_that_peft_loads(tmp_path, monkeypatch, capsys):
    peft = pytest.importorskip("peft")
    import tokenizers
    import transformers

    base, out = tmp_path / "base", tmp_path / "adapter"
    config = transformers.GPT2Config(vocab_size=256, n_positions=64, n_embd=96, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(base)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: number for number, letter in enumerate(letters)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(base)

    monkeypatch.setattr(sys, "argv", ["lora", "--model", str(base), "--rounds=2", f"--out={out}"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    first, second = (line.split() for line in capsys.readouterr().out.splitlines()[:2])
    assert float(second[4].rstrip(",")) < float(first[4].rstrip(","))
    assert float(second[-4]) < 2.5
    tuned = peft.PeftModel.from_pretrained(transformers.GPT2LMHeadModel.from_pretrained(base), out)
    assert all(each.any() for name, each in tuned.state_dict().items() if "lora_B" in name)
