PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := "$(BIN)/python" -m pip install --quiet --constraint constraints.txt
SNAKEMAKE := "$(BIN)/snakemake"

.PHONY: all install install-peers test test-cluster lint bench reference-figures report notebook tensorboard constraints

all: install
	$(SNAKEMAKE) all $(ARGS)

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("revpipe needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	touch $@

.venv/explore: .venv/installed
	$(PIP) --editable '.[explore]'
	touch $@

install-peers: .venv/peers

.venv/peers: .venv/installed
	DS_BUILD_OPS=0 $(PIP) --editable '.[deepspeed]'
	$(PIP) --no-deps revlib
	touch $@

test: install
	"$(BIN)/pytest" $(ARGS)

test-cluster: install
	tests/cluster/run $(ARGS)

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	$(SNAKEMAKE) --lint

bench: install
	-$(MAKE) install-peers
	"$(BIN)/revpipe" bench $(ARGS)

reference-figures: install
	$(SNAKEMAKE) all --config scale=reference

report: all
	$(SNAKEMAKE) --report report.html $(ARGS)

notebook: .venv/explore
	"$(BIN)/jupyter" lab workflow/notebooks $(ARGS)

tensorboard: .venv/explore
	"$(BIN)/tensorboard" --logdir results $(ARGS)

constraints: .venv/explore .venv/peers
	{ head -n 1 constraints.txt; "$(BIN)/pip" freeze --all --exclude pip --exclude-editable | sed 's/+cpu$$//'; } > constraints.new
	mv constraints.new constraints.txt
