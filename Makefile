PYTHON ?= python3
BIN := .venv/bin
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint reference gpu-check vllm-check

demo: .venv/.base
	$(BIN)/testbed sim --request-rate 5,10,15,20,25,30,40,60,80 --num-prompts 3000 --slo 'p99_e2e<500ms'
	$(BIN)/testbed tune --slo 'p99_e2e<500ms'
	@echo "To see the curves: $(BIN)/testbed dashboard"

# What to run before a commit: the linters, and the tests that take the least time for what they cover.
QUICK_TESTS := tests/models tests/cost tests/config tests/results tests/interop tests/workload \
	tests/policy/test_recorded_vllm.py tests/policy/test_schedulers.py tests/policy/test_routers.py \
	tests/sim/test_known_faults.py tests/sim/test_clusters.py tests/released/test_formats.py
check: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(QUICK_TESTS)

# Threads that spin while they wait would take the cores from the other workers.
test: .venv/.dev
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# It installs nothing, so that it needs no network. PYTHON must have the `real` extra's packages, and a CUDA torch.
gpu-check:
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) -m experiments.gpu.check

# It installs nothing either. VLLM_PYTHON must have vLLM, and serving needs its CPU build. A GPU is never used.
VLLM_PYTHON ?= $(PYTHON)
VLLM_CHECKS ?= decisions edges serving overhead
vllm-check:
	for check in $(VLLM_CHECKS); do \
		PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(VLLM_PYTHON) -m experiments.plugin.$$check || exit 1; \
	done

reference: .venv/.base
	$(BIN)/python docs/reference.py > docs/reference/commands.md

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# The torch release is the one that the tests are run with. The package itself takes any from 2.11.
# pip fetches it, since uv reads none of pip's settings and would miss a CPU build that they offer. uv is much
# faster at the rest. Few of these packages' modules are ever imported, so those are compiled then.
TORCH := torch==2.13.0
.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile $(TORCH) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(TORCH) --editable '.[real,dev]' \
		|| $(BIN)/python -m pip install --quiet --no-compile $(TORCH) --editable '.[real,dev]'
	@touch $@ .venv/.base
