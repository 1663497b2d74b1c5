# `make serve` and `make test` need only Python 3.11 or later, and install into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PEER_VENV := build/benchmarks/venv
SUITE ?= engine training http

.PHONY: serve test lint benchmark constraints clean

serve: $(VENV)/installed  # with options: make serve ARGS="models/ --port 9000"
	$(BIN)/layerserve serve $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile -m "not external" $(ARGS)

lint: $(VENV)/installed-dev
	@status=0; for check in "ruff check ." "ruff format --check ." mypy lint-imports; do \
		echo "$$check"; $(BIN)/$$check || status=1; \
	done; exit $$status

benchmark: $(VENV)/installed $(PEER_VENV)/installed  # one suite: make benchmark SUITE=engine ARGS="--models mlp"
	@for suite in $(SUITE); do $(BIN)/python -m benchmarks.$$suite $(ARGS) || exit; done

constraints:  # pins the newest versions that pyproject.toml allows
	$(PYTHON) scripts/pin_versions.py > constraints.new && mv constraints.new constraints.txt

clean:
	rm -rf .venv build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip $(PEER_VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON")'
	$(PYTHON) -m venv $(@:/bin/pip=)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@$(BIN)/python -m compileall -q service
	@touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[dev]"
	@$(BIN)/python -m compileall -q service
	@touch $@ $(VENV)/installed

$(PEER_VENV)/installed: benchmarks/requirements.txt | $(PEER_VENV)/bin/pip
	$(PEER_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --requirement $<
	@touch $@
