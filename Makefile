PYTHON ?= python3
BIN := .venv/bin
# CUDA is slow to compile, so .venv gets kernels only for this machine's GPUs, and none if it has no GPU.
LOWSHOT_CUDA_ARCHITECTURES ?= native
CPP_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')
# Tests run side by side, so each takes one thread unless it asks for more, and idle threads must not spin.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest

.PHONY: setup demo test test-slow lint format bench sanitize gpu-check

setup: .venv/installed

demo: setup
	$(BIN)/lowshot demo

test: setup
	$(PYTEST) -m 'not slow and not sanitizers' --numprocesses 2 --dist worksteal

# An install, compilations for other GPUs, the thread simulator, Inductor, and a rehearsal of gpu-check.
test-slow: setup
	$(PYTEST) -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP_FILES)

bench: setup
	$(BIN)/pytest benchmarks --quiet --benchmark-quiet $(ARGS)

sanitize: setup
	$(BIN)/pytest -m sanitizers

# Uses the environment as it is, since a GPU machine may have no network.
gpu-check:
	$(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

.venv/installed: pyproject.toml setup.py $(shell find csrc -type f)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	LOWSHOT_CUDA_ARCHITECTURES=$(LOWSHOT_CUDA_ARCHITECTURES) $(BIN)/pip install $(PIP_FLAGS) --editable '.[dev]'
	touch $@
