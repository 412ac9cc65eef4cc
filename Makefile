PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench sanitize gpu-check

setup: .venv/installed

demo: setup
	$(BIN)/lowshot demo

test: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/pytest benchmarks --quiet --benchmark-quiet $(ARGS)

sanitize: setup
	$(BIN)/pytest -m sanitizers

# Uses the environment as it is, since a GPU machine may have no network.
gpu-check:
	$(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

.venv/installed: pyproject.toml setup.py $(shell find csrc -type f)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
