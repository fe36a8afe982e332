PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# On a busy machine, the threads of small matrix products spend most of their time waiting for each other.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
PROCESSES ?= 2
IN_PARALLEL := --numprocesses $(PROCESSES) --dist loadgroup --durations 10

.PHONY: install tools demo test test-slow test-ray test-all test-gpu lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fairray needs Python 3.11 or newer")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/fairray demo

test: install
	$(PYTEST) $(IN_PARALLEL) -m 'not slow and not gpu'

tools:
	.ci/tools

# These need Linux, and download SigLIP (813 MB) and two small models.
test-slow: install tools
	$(PYTEST) $(IN_PARALLEL) -m 'slow and not ray and not gpu'

# Those with several hosts need root, for namespaces.
test-ray: install tools
	$(PYTEST) --durations 20 -m ray

test-all: test test-slow test-ray

test-gpu: install
	$(PYTEST) -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
