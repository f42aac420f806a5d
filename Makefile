PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
FLOORS ?= .venv-floors
FLOOR_TESTS ?= tests/api tests/cli/test_exit_status.py tests/cli/test_exporting.py tests/cli/test_listing.py \
	tests/config tests/core tests/data tests/engine tests/formats tests/models tests/report tests/storage tests/tune

.PHONY: install demo test test-all gpu-check chaos floors lint format bench bench-peers gpu-bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/rayfl run examples/quickstart.yaml

test: $(INSTALLED)
	$(PYTEST) -m "not slow and not chaos and not gpu and not counts"

test-all: test
	$(PYTEST) -m "slow and not chaos"

# On this machine's GPU, or else on the stand-in. The counts are always the stand-in's.
gpu-check: $(INSTALLED)
	$(PYTEST) --stand-in -m gpu tests/gpu
	CUDA_VISIBLE_DEVICES= $(PYTEST) --stand-in -m counts tests/gpu

chaos: $(INSTALLED)
	$(BIN)/pytest -v -m "chaos or not chaos" tests/clusters/test_chaos.py

# The oldest dependencies that pyproject.toml allows. They get an environment of their own.
floors:
	test -x $(FLOORS)/bin/uv || { $(PYTHON) -m venv $(FLOORS) && $(FLOORS)/bin/python -m pip install uv; }
	$(FLOORS)/bin/python tests/floors.py >$(FLOORS)/floors.txt
	echo import-linter >$(FLOORS)/excluded.txt  # it needs a newer rich than rayfl does
	$(FLOORS)/bin/uv pip install --python $(FLOORS) -r $(FLOORS)/floors.txt --excludes $(FLOORS)/excluded.txt --editable '.[dev]'
	rm -rf $(FLOORS)/demo
	$(FLOORS)/bin/rayfl demo --out $(FLOORS)/demo
	$(FLOORS)/bin/pytest -m "not slow and not chaos" $(FLOOR_TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(INSTALLED)
	missed=0; for one in rounds kernels fast_paths sweep scale scale_out costs large_data waiting privacy sequence_engines; do $(BIN)/python benchmarks/$$one.py || missed=1; done; exit $$missed

bench-peers: $(INSTALLED)
	$(BIN)/python benchmarks/peers/install.py
	$(BIN)/python benchmarks/rounds.py --peers w1 w2 w3

# Needs neither Ray nor a network. For some of its steps only: make gpu-bench STEPS="w1 w2"
gpu-bench: $(INSTALLED)
	$(BIN)/python benchmarks/gpu.py $(STEPS)
