PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
FLOOR ?= .venv-floor
FLOOR_TESTS := tests/ops tests/launcher/engine tests/launcher/distributed
SOURCES := launcher conf ops recipes
# Left to find its plugins, each pytest process would rewrite the asserts of all of hypothesis.
PLUGINS := --disable-plugin-autoload -p xdist -p timeout -p hypothesispytest
PYTEST := $(BIN)/pytest $(PLUGINS)

.PHONY: bytecode train lint reference bench gpu-check
.PHONY: test test-slow test-floor test-install test-install-newest test-install-lowest

# Overrides go in ARGS: make train ARGS="launch.nproc=2"
train: $(READY)
	$(BIN)/gacc train +recipe=bert $(ARGS)

test: bytecode
	$(PYTEST) -n 2 -m "not slow" $(ARGS)

# One worker more than cores, since many of these tests wait. tests/conftest.py puts the longest files first.
test-slow: bytecode
	$(PYTEST) -n 3 --dist loadfile --no-loadscope-reorder --timeout 600 -m slow $(ARGS)

# The engine's and the kernels' quick tests on the oldest torch and Triton that gacc declares.
# PYTHONPATH puts this checkout ahead of the gacc in that venv. The venv was not compiled, so Python must keep bytecode.
test-floor: .typing/gacc
	test -x $(FLOOR)/bin/pytest || $(MAKE) test-install-lowest
	PYTHONPATH=$(CURDIR)/.typing PYTHONDONTWRITEBYTECODE= $(FLOOR)/bin/pytest $(PLUGINS) -n 2 -m "not slow" $(FLOOR_TESTS) $(ARGS)

# Each end of the declared ranges gets a new venv of its own. `make -j2` runs the two side by side.
test-install: test-install-newest test-install-lowest

test-install-newest:
	$(PYTHON) -m tests.installs newest

test-install-lowest:
	$(PYTHON) -m tests.installs lowest --keep $(FLOOR)

# Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile the source again.
bytecode: $(READY)
	$(BIN)/python -m compileall -q $(SOURCES) tests benchmarks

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

# pip would compile on one core. Some packages ship files for a later Python, which do not compile.
# Nothing imports their own tests, or the templates from which transformers makes its models.
$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile -e ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 -x 'site-packages/.*/(tests/|modular_)' $(VENV)/lib || true
	touch $@

# Static tools cannot follow pyproject.toml's folder mapping, so they see the package through links.
.typing/gacc:
	mkdir -p $@
	touch $@/__init__.py
	for name in $(SOURCES); do ln -sfn ../../$$name $@/$$name; done
