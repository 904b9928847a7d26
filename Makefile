MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
VLLM ?= vllm

BIN := .venv/bin
GPU := build/gpu
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := $(wildcard csrc/*.* csrc/kernels/*)
CPP := $(NATIVE) $(wildcard tests/kernels/*.cpp benchmarks/*.cpp)
INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(NATIVE)

.PHONY: serve test test-gpu test-vllm lint format

serve: .venv/.serve
	exec $(BIN)/baton serve "$(MODEL)" --prefill 1 --decode 1 --split always $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# In an environment that is layered over PYTHON's, so it has that one's torch and changes nothing there.
test-gpu:
	@$(PYTHON) tests/gpu/host.py $(GPU)
	$(MAKE) --no-print-directory $(GPU)/.installed
	HF_HUB_OFFLINE=1 $(GPU)/bin/python -m pytest --slow tests/gpu tests/backends/test_sampling.py $(ARGS)
	$(GPU)/bin/python benchmarks/gpu.py

$(GPU)/.installed: $(INPUTS)
	$(GPU)/bin/python -m pip install --quiet --editable '.[torch]' \
		hypothesis openai pytest pytest-asyncio pytest-timeout
	@touch $@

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

.venv/.serve: $(INPUTS) | $(BIN)/python
	@echo "Installing Baton into .venv and compiling its kernels. This takes about a minute."
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: $(INPUTS) | $(BIN)/python
	@echo "Installing Baton and its test dependencies, which include torch, into .venv."
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.serve
