# Every target first installs what it needs into .venv. Pass options as ARGS="...".
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-arm test-windows test-onnxruntime check-install lint format docs bench gpu

demo: .venv/examples.installed
	$(BIN)/python examples/digits.py $(ARGS)

test: .venv/test.installed
	$(BIN)/python -m pytest -q -n auto $(ARGS)

# As on another system, in an emulator. ARGS=--short runs only the part that CI does.
test-arm test-windows: test-%: .venv/emulators.installed
	$(BIN)/python tools/emulate.py $* $(ARGS)

# ONNX Runtime has no build for Python 3.15 yet, so it runs the exported models in another process.
test-onnxruntime: .venv/test.installed
	python3.14 -m venv .venv/onnxruntime
	.venv/onnxruntime/bin/pip install --quiet --upgrade onnxruntime
	ONNX_PYTHON=$(CURDIR)/.venv/onnxruntime/bin/python $(BIN)/python -m pytest -q tests/onnx $(ARGS)

check-install: .venv/test.installed .venv/lint.installed
	$(BIN)/python tools/check_install.py

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/write_stubs.py --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/lint.installed
	$(BIN)/python tools/write_stubs.py
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/docs.installed
	$(BIN)/mkdocs build --strict $(ARGS)

bench: .venv/benchmarks.installed
	$(BIN)/python -m benchmarks $(ARGS)

# Needs a GPU, and compute-sanitizer from the CUDA toolkit.
gpu: .venv/test.installed .venv/benchmarks.installed .venv/cuda.installed
	$(BIN)/pip install --quiet "jax[cuda13]"
	PYTHON=$(BIN)/python tests/cuda/run

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
