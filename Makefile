# Each target creates .venv if needed. It requires Python 3.14, since Ray has no build for 3.15.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
UV := $(BIN)/python scripts/run_uv.py
# Without cached bytecode, every Flower process would compile PyTorch and fed_app again.
export UV_COMPILE_BYTECODE ?= 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo deployment-demo test pytest test-oldest test-newest lint install

demo: $(INSTALLED)
	$(BIN)/fedward run demo

deployment-demo: $(INSTALLED)
	$(BIN)/python examples/deployment/run.py

test: $(INSTALLED)
	$(MAKE) --jobs 2 --keep-going --no-print-directory pytest lint

# One thread per worker: busy-waiting OpenMP threads would compete for the same cores.
pytest: $(INSTALLED)
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup \
		--no-loadscope-reorder

# Test fedward-strategies alone, in a new environment, at both ends of its version ranges.
ENVIRONMENT_ROOT ?= build
test-oldest: PYTHON_VERSION := 3.12
test-oldest: RESOLUTION := lowest-direct
test-newest: PYTHON_VERSION := 3.15
test-newest: RESOLUTION := highest
test-oldest test-newest: $(INSTALLED)
	$(BIN)/uv venv --clear --no-project --python $(PYTHON_VERSION) $(ENVIRONMENT_ROOT)/$@
	$(BIN)/uv pip install --python $(ENVIRONMENT_ROOT)/$@ --resolution $(RESOLUTION) \
		--requirements packages/fedward-strategies/pyproject.toml \
		./packages/fedward-strategies 'pytest>=9.2' 'hypothesis>=6.179'
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(ENVIRONMENT_ROOT)/$@/bin/pytest \
		--confcutdir tests/strategies --hypothesis-profile ci tests/strategies

# mypy has the lowest priority, so that under `make test` it uses the time in which tests wait.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	nice -n 19 $(BIN)/mypy

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check --constraint constraints.txt uv
	$(UV) pip install --python .venv --constraints constraints.txt --editable '.[dev]'
	touch $@
