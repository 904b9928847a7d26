MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
INSTALL_ARGS ?=
PYTHON ?= python3
VLLM ?= vllm
BENCH ?=
HOST_PYTHON ?= 3.12
JOBS ?= 8
MINUTES ?= 8

BIN := .venv/bin
GPU := build/gpu
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt $(INSTALL_ARGS)
NATIVE := $(wildcard csrc/*.* csrc/kernels/*)
CPP := $(NATIVE) $(wildcard tests/kernels/*.cpp benchmarks/*.cpp)
INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(NATIVE)

# Seconds that test-gpu has left, less 20 for stopping. It is never 0, which `timeout` takes as no limit.
BEGAN := $(shell date +%s)
LEFT = $$(left=$$(($(BEGAN) + 60 * $(MINUTES) - 20 - $$(date +%s))); echo $$((left > 0 ? left : 1)))
# Only the plugins that pyproject.toml names are loaded, since the host may have any others.
GPU_TESTS = HF_HUB_OFFLINE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=2 \
	timeout --foreground --signal INT --kill-after 15 $(LEFT) \
	$(GPU)/bin/python -m pytest --slow --quiet --tb short -ra
GPU_FILES := tests/gpu tests/backends/test_sampling.py --ignore tests/gpu/test_benchmark.py
# This test measures the GPU's free memory, so no other may run beside it.
ALONE := test_the_pool_takes

.PHONY: serve test test-gpu test-gpu-wheels test-vllm lint format

serve: .venv/.serve
	exec $(BIN)/baton serve "$(MODEL)" --prefill 1 --decode 1 --split always $(ARGS)

# The tests start hundreds of Python processes, which share bytecode and load only the plugins that pyproject.toml names.
# Two test processes share two cores, so a thread that spins while it waits takes a core from one that has work.
test: .venv/.dev
	PYTHONDONTWRITEBYTECODE= PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 \
		$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# In an environment that is layered over PYTHON's, so it has that one's torch and changes nothing there.
# The benchmark has the GPU to itself, and two thirds of the time that the installation leaves.
test-gpu:
	@$(PYTHON) tests/gpu/host.py check $(GPU)
	@$(MAKE) --no-print-directory $(GPU)/.installed
	@status=0; : > $(GPU)/table.md; \
	$(GPU)/bin/python benchmarks/gpu.py --seconds $$((2 * $(LEFT) / 3)) --output $(GPU)/table.md $(BENCH) || status=1; \
	$(GPU_TESTS) tests/gpu/test_backend.py -k '$(ALONE)' || status=1; \
	$(GPU_TESTS) --numprocesses $(JOBS) --dist loadgroup $(GPU_FILES) -k 'not $(ALONE)' $(ARGS) || status=1; \
	cat $(GPU)/table.md; exit $$status

$(GPU)/.installed: $(INPUTS) tests/gpu/host.py
	$(PYTHON) tests/gpu/host.py install $(GPU)
	@touch $@

test-gpu-wheels:
	$(PYTHON) tests/gpu/host.py gather build/wheels $(HOST_PYTHON)

# vLLM and UCX probe the network by themselves, so they get one that has only loopback.
test-vllm: .venv/.dev
	$(BIN)/python -c 'from baton.models.hub import find_folder as f; \
		f("HuggingFaceTB/SmolLM2-135M-Instruct"); f("HuggingFaceTB/SmolVLM-256M-Instruct")'
	HF_HUB_OFFLINE=1 VLLM="$(VLLM)" RECORD="$(RECORD)" unshare --net --map-root-user sh -c \
		'ip link set lo up && exec $(BIN)/python -m pytest --slow --timeout 1800 tests/vllm $(ARGS)'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Baton needs Python 3.11 or later; name one with PYTHON=")'
	$(PYTHON) -m venv .venv

$(BIN)/cmake: constraints.txt | $(BIN)/python
	$(INSTALL) cmake
	@touch $@

.venv/.serve: $(INPUTS) | $(BIN)/python
	@echo "Installing Baton into .venv and compiling its kernels. This takes about a minute."
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: $(INPUTS) | $(BIN)/python
	@echo "Installing Baton and its test dependencies, which include torch, into .venv."
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.serve
