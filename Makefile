PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# Tests start sftpost hundreds of times, and Python may have been told not to keep its bytecode.
COMPILE := $(BIN)/python -m compileall -q app

.PHONY: run test test-quick lint bench simulate soak exactly-once openapi pins

run: .venv/.runtime ## land a sample batch on an embedded SFTP server
	$(BIN)/sftpost demo $(ARGS)

test: .venv/.dev ## every test; one that needs a missing program is skipped
	$(COMPILE)
	$(PYTEST) $(ARGS)

test-quick: .venv/.dev ## about 90 seconds; needs no program but Python
	$(COMPILE)
	$(PYTEST) -m "not slow" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev ## ARGS=--help lists the suites
	$(BIN)/python -m tests.benchmarks $(ARGS)

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.integration.faults.soak --faults 500 $(ARGS)

exactly-once: .venv/.dev
	$(BIN)/python -m tests.deploy.exactly_once --faults 200 $(ARGS)

openapi: .venv/.dev ## rewrite the generated files: openapi/ and docs/settings.md
	$(BIN)/python -m tests.support.generated

PIN := uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-header --no-annotate
pins: ## rewrite the pinned requirements; needs uv
	$(PIN) --output-file requirements.txt
	$(PIN) --extra dev --constraint requirements.txt --output-file requirements-dev.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sftpost needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.runtime: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --requirement requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	@echo installed > $@

.venv/.dev: requirements-dev.txt .venv/.runtime
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	@echo installed > $@
