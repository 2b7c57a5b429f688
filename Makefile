# Each target first does the set-up that it needs, in .venv. `make test PYTEST_FLAGS="-k cond"` passes flags on.
PYTHON ?= python3
# The vendor's compiler has wheels for Python 3.9 to 3.11 only.
ASCEND_PYTHON ?= $(firstword $(shell command -v python3.11 || true) $(PYTHON))
JOBS ?= 2

BIN := .venv/bin
# The workers share the cores, so threads that wait must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder
# A `-k` may match no test in one of the two runs, for which pytest exits with 5.
MAY_MATCH_NONE = $(if $(filter -k%,$(PYTEST_FLAGS)),|| test $$? = 5)
RUN := .venv/.installed-run
DEV := .venv/.installed-dev
VENDOR := .venv-ascend/.installed

.PHONY: demo test test-all bench lint wheel-check vendor
.NOTPARALLEL:

demo: $(RUN)
	$(BIN)/python examples/demo.py
	$(BIN)/python examples/emulated_early_exit.py

# The emulated device cannot be uninstalled, so its tests are a run of their own.
test: MARKS := not slow and not install
test test-all: $(DEV) vendor
	$(PYTEST) -m "$(MARKS)" $(PYTEST_FLAGS) $(MAY_MATCH_NONE)
	$(PYTEST) -m "$(MARKS)" tests/on_emulator $(PYTEST_FLAGS) $(MAY_MATCH_NONE)

wheel-check: $(DEV)
	$(BIN)/python -m pytest -m install $(PYTEST_FLAGS)

bench: $(DEV)
	$(BIN)/python -m benchmarks $(BENCH_FLAGS)

lint: $(DEV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

vendor:
	@$(MAKE) --no-print-directory $(VENDOR) || printf '%s\n' '' \
	  '*** The Ascend compiler was NOT installed, so it will check NO kernel in this run.' \
	  '*** Its wheels exist only for Linux on x86_64 and aarch64, with Python 3.9 to 3.11.' \
	  '*** To name such a Python: rm -r .venv-ascend; make test ASCEND_PYTHON=/path/to/python3.11' '' >&2

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	  "The pinned versions need Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(RUN): requirements/run.txt requirements/constraints.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -r requirements/run.txt
	$(BIN)/python -m pip install --no-deps --editable .
	@touch $@

$(DEV): requirements/dev.txt $(RUN)
	$(BIN)/python -m pip install -r requirements/dev.txt
	@touch $@

$(VENDOR): requirements/ascend.txt
	test -x .venv-ascend/bin/python || $(ASCEND_PYTHON) -m venv .venv-ascend
	.venv-ascend/bin/python -m pip install --only-binary :all: -r requirements/ascend.txt
	@touch $@
