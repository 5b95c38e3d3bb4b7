PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test test-quick lint setup pins

demo: $(READY)
	$(BIN)/kvlane demo

test: $(READY)
	$(BIN)/pytest

test-quick: $(READY)
	$(BIN)/pytest -m "not vllm"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

setup: $(READY)

pins: $(BIN)/uv
	$(BIN)/uv pip compile -q --upgrade --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml -o constraints.txt

$(READY): pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python -c constraints.txt --group dev -e ".[vllm]"
	touch $@

# Debian ships Python's venv support as a package of its own.
$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvlane needs Python 3.11 or newer: make PYTHON=python3.11")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { $(AS_ROOT) apt-get update && $(AS_ROOT) apt-get install -y python3-venv; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q uv==0.14.0
