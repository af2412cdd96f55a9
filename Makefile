# Each target works alone on a fresh machine: it makes its environment and installs what it needs.
PYTHON ?= python3
export PYTHON

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet
NATIVE := CMakeLists.txt pyproject.toml bindings/generate.py $(wildcard csrc/* cmake/*)

.PHONY: demo test test-long test-integrations test-c test-model test-packaging test-windows lint bench
.PHONY: wheel wheel-windows docs reference

demo: .venv/demo.done
	$(BIN)/python examples/demo.py

test: .venv/test.done
	$(BIN)/pytest -n auto --dist loadfile -m "not runtime and not release and not wine and not long"

test-long: .venv/test.done
	$(BIN)/pytest -n auto -m long

test-integrations: .venv/test.done .venv-fedbiomed/built.done
	$(BIN)/pytest -m runtime tests/integrations --ignore-glob='*fedbiomed*'
	.venv-fedbiomed/bin/pytest tests/integrations/test_fedbiomed*.py

test-c:
	tests/c/run

test-model:
	tests/model/run

test-packaging: .venv/test.done
	tests/packaging.sh
	$(BIN)/pytest -m release tests/release

test-windows: .venv/test.done
	tests/windows/run

wheel: .venv/pip.done
	bindings/wheel.sh dist

wheel-windows:
	bindings/windows-wheel.sh dist

docs: .venv/docs.done
	$(BIN)/mkdocs build --strict

reference: .venv/test.done
	$(BIN)/python docs/reference/api.py

lint: .venv/lint.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32

bench: .venv-bench/built.done
	.venv-bench/bin/pytest bench $(BENCH)

.venv/pip.done:
	bindings/system-packages.sh
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	touch $@

.venv/demo.done: .venv/pip.done $(NATIVE)
	@echo "Building secagg and installing PyTorch; the first time takes a few minutes."
	$(INSTALL) --group demo --editable ".[federation]"
	touch $@

.venv/test.done: .venv/pip.done $(NATIVE)
	$(INSTALL) --group test --group runtimes --editable ".[federation,dp,tensorboard]"
	$(INSTALL) --no-deps --group test-peers
	touch $@ .venv/demo.done

.venv/docs.done: .venv/pip.done pyproject.toml
	$(INSTALL) --group docs
	touch $@

.venv/lint.done: .venv/test.done
	$(INSTALL) --group lint
	touch $@

.venv-fedbiomed/built.done: .venv/test.done tests/integrations/fedbiomed-env.sh $(NATIVE)
	tests/integrations/fedbiomed-env.sh .venv-fedbiomed
	touch $@

# Fed-BioMed and declearn pin old libraries, so they come without their dependencies.
.venv-bench/built.done: $(NATIVE)
	bindings/system-packages.sh
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet "pip>=25.1"
	.venv-bench/bin/pip install --quiet --no-deps --group bench-peers
	.venv-bench/bin/pip install --quiet --no-warn-conflicts --group bench --editable ".[federation]"
	touch $@
