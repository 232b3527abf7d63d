PYTHON ?= python3
VENV ?= .venv
# The release that the tests and figures were made with.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: install demo test test-slow lint docs gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py $(wildcard torchlopt/learned/*/csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: install
	rm -rf outputs/demo
	$(BIN)/torchlopt meta-train estimator=es_single steps=1500 evaluation.every=500 out=outputs/demo
	$(BIN)/python benchmarks/demo.py outputs/demo/best.safetensors

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m slow --dist loadfile

# It installs nothing, so that it runs offline on whatever torch a GPU machine has.
gpu-check:
	PYTHONPATH=.$${PYTHONPATH:+:$$PYTHONPATH} $(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_check.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the manual to site/. A broken link or anchor fails the build.
docs: install
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict
