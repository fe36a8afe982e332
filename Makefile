PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install tools demo test test-slow test-all test-gpu lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fairray needs Python 3.11 or newer")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/fairray demo

test: install
	$(BIN)/pytest -m 'not slow and not gpu'

tools:
	.ci/tools

# These need Linux, and download two small models. Those with several hosts need root, for namespaces.
test-slow: install tools
	$(BIN)/pytest -m 'slow and not gpu'

test-all: test test-slow

test-gpu: install
	$(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
