PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
SOURCES := launcher conf ops recipes

.PHONY: train test test-slow lint bench gpu-check reference

# Overrides go in ARGS: make train ARGS="launch.nproc=2"
train: $(READY)
	$(BIN)/gacc train +recipe=bert $(ARGS)

test: $(READY)
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

# One worker more than cores, since many of these tests wait. tests/conftest.py puts the longest files first.
test-slow: $(READY)
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder -m slow $(ARGS)

lint: $(READY) .typing/gacc
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports --no-cache

reference: $(READY)
	$(BIN)/python docs/write_reference.py > docs/reference.md

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, since a GPU machine may have no network: without .venv it uses the Python on the path.
gpu-check: .typing/gacc
	PYTHONPATH=$(CURDIR)/.typing:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check -e ".[dev]"
	touch $@

# Static tools cannot follow pyproject.toml's folder mapping, so they see the package through links.
.typing/gacc:
	mkdir -p $@
	touch $@/__init__.py
	for name in $(SOURCES); do ln -sfn ../../$$name $@/$$name; done
