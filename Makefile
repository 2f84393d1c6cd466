PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# pip would spend minutes compiling every module. Python compiles and keeps the few that `make` imports.
unexport PYTHONDONTWRITEBYTECODE
PIP := "$(BIN)/python" -m pip install --quiet --no-compile --constraint constraints.txt
NEW_ENOUGH := -c 'import sys; sys.version_info >= (3, 11) or sys.exit("revpipe needs Python 3.11 or newer: make PYTHON=python3.11")'
SNAKEMAKE := "$(BIN)/snakemake"
BRIEFLY := PYTHONPATH="workflow$${PYTHONPATH:+:$$PYTHONPATH}" $(SNAKEMAKE) --logger=brief

.PHONY: all install install-peers test test-mock-gpu test-slow test-cluster gpu-check lint bench reference-figures pictures report notebook tensorboard constraints

all: .venv/workflow
	@$(BRIEFLY) all $(ARGS)
	@"$(BIN)/python" workflow/scripts/conclude.py

install: .venv/installed

# Python's own pip takes twice as long as a recent one to resolve the packages.
.venv/workflow: pyproject.toml constraints.txt
	@$(PYTHON) $(NEW_ENOUGH)
	@echo "Installing into .venv; pip's log is .venv/install.log."
	@$(PYTHON) -m venv .venv
	@{ $(PIP) 'pip>=26' && $(PIP) --editable '.[workflow]'; } >.venv/install.log 2>&1 || \
		{ tail -n 20 .venv/install.log >&2; exit 1; }
	@touch $@

.venv/installed: .venv/workflow
	$(PIP) --editable '.[dev]'
	"$(BIN)/python" -m compileall -qq -j0 .venv/lib || true  # some packages ship files for other Pythons
	touch $@

.venv/explore: .venv/installed
	$(PIP) --editable '.[explore]'
	touch $@

install-peers: .venv/peers

.venv/peers: .venv/installed
	DS_BUILD_OPS=0 $(PIP) --editable '.[deepspeed]'
	$(PIP) --no-deps revlib
	touch $@

# Two files at a time, since tests spend much of theirs starting processes and waiting for them.
test: install
	"$(BIN)/pytest" --numprocesses=2 --dist=loadfile $(ARGS)

# Triton stands apart, since torch would otherwise load it in every process. It is pinned here, since
# among the constraints it would contradict the version that a GPU build of torch asks for. The pin is the
# version that the constraints' torch brings.
.venv/triton: .venv/installed
	$(PIP) --no-deps --upgrade --target $@ triton==3.7.1
	touch $@

.venv/mock_cuda.so: tests/mock_cuda/device.cpp .venv/installed
	torch=$$("$(BIN)/python" -c 'import torch; print(torch.__path__[0])') && $(CXX) -std=c++20 -shared -fPIC $< -o $@ \
		-I"$$torch/include" -L"$$torch/lib" -Xlinker -rpath -Xlinker "$$torch/lib" -lc10 -ltorch_cpu

test-mock-gpu: .venv/triton .venv/mock_cuda.so
	PYTHONPATH=.venv/triton "$(BIN)/pytest" tests/gpu/test_triton.py
	PYTHONPATH=.venv/triton:tests/mock_cuda MOCK_CUDA_LIBRARY=.venv/mock_cuda.so TRITON_INTERPRET=1 \
		"$(BIN)/pytest" -m gpu tests/gpu/test_gpu*.py $(ARGS)

MARKERS ?= slow
test-slow: install
	"$(BIN)/pytest" --numprocesses=2 --dist=loadfile -m "$(MARKERS)" $(ARGS)

test-cluster: install .venv/triton
	tests/cluster/run $(ARGS)

# It installs nothing, and takes .venv only if this machine's Python has no torch. Status 77 means no GPU.
gpu-check:
	@python="$(PYTHON)"; \
	"$$python" -c 'from importlib.util import find_spec; exit(not find_spec("torch"))' || \
		[ ! -x "$(BIN)/python" ] || python="$(BIN)/python"; \
	"$$python" $(NEW_ENOUGH) || exit; \
	PYTHONPATH="core$${PYTHONPATH:+:$$PYTHONPATH}" "$$python" -m revpipe gpu-check $(ARGS) || [ $$? = 77 ]

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	$(SNAKEMAKE) --lint

bench: install
	-$(MAKE) install-peers
	"$(BIN)/revpipe" bench $(ARGS)

reference-figures: .venv/workflow
	@$(BRIEFLY) all --config scale=reference
	@"$(BIN)/python" workflow/scripts/conclude.py

pictures: reference-figures
	for name in memory_ranks frontier gradient_error bandwidth; do pdftoppm -r 130 -png -singlefile figures/$$name.pdf docs/$$name; done

report: all
	$(SNAKEMAKE) --report report.html $(ARGS)

notebook: .venv/explore
	"$(BIN)/jupyter" lab workflow/notebooks $(ARGS)

tensorboard: .venv/explore
	"$(BIN)/tensorboard" --logdir results $(ARGS)

constraints: .venv/explore .venv/peers
	{ head -n 1 constraints.txt; "$(BIN)/pip" freeze --all --exclude pip --exclude-editable | sed 's/+cpu$$//'; } > constraints.new
	mv constraints.new constraints.txt
