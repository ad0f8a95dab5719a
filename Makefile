# Each target sets up what it needs in .venv.
PYTHON ?= python3
TESTS ?= tests
BIN := .venv/bin
PACKAGING := pyproject.toml setup.py $(wildcard csrc/cpu/*)
# One thread per worker: the workers already fill the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -p no:benchmark -n auto --maxprocesses 4 --dist worksteal

.PHONY: train test test-slow lint bench

train: .venv/gan.stamp
	$(BIN)/python -m gan.train $(ARGS)

test: .venv/dev.stamp
	$(PYTEST) $(TESTS) -m "not slow" $(ARGS)

test-slow: .venv/dev.stamp
	$(PYTEST) $(TESTS) -m slow $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy bures_ops gan bench setup.py

bench: .venv/dev.stamp
	$(BIN)/python -m pytest -q --benchmark-only $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.stamp: $(PACKAGING) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
