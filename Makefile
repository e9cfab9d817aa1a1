# Every target does its own set-up, in .venv.
PYTHON ?= python3
TORCH ?= torch>=2.11
BIN := .venv/bin
SOURCES := $(shell find csrc -type f)
JOBS := $(shell getconf _NPROCESSORS_ONLN)

export PATH := $(CURDIR)/$(BIN):$(PATH)
ifeq ($(shell command -v nvcc || ls $(or $(CUDA_HOME),/usr/local/cuda)/bin/nvcc 2>/dev/null),)
  $(info nvcc was not found, so torchops is built for the CPU only.)
  export TORCHOPS_CPU_ONLY := 1
else ifeq ($(shell nvidia-smi -L 2>/dev/null),)
  # With no GPU to run them, one architecture is enough to check that the kernels compile.
  export TORCH_CUDA_ARCH_LIST ?= 9.0
endif

.PHONY: demo test benchmark lint tidy sanitize format clean

demo: .venv/torchops
	$(BIN)/python examples/align_frames.py

# Threads that spin while they wait would take the cores from the other workers.
test: .venv/torchops
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist loadgroup

benchmark: .venv/torchops
	$(BIN)/python -m benchmarks

lint: .venv/linters
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/mypy

tidy: .venv/linters
	printf '%s\n' $(filter %.cpp,$(SOURCES)) | xargs -P $(JOBS) -I FILE $(BIN)/clang-tidy --quiet FILE -- \
	  -std=c++23 -Icsrc $$($(BIN)/python tools/include_flags.py)

sanitize: .venv/torchops
	tools/sanitize.sh

format: .venv/linters
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(SOURCES)

clean:
	rm -rf .venv build dist *.egg-info torchops/*.so torchops/_build.json

.venv/torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" numpy ninja "setuptools>=77"
	touch $@

.venv/linters: .venv/torch tools/linters.txt
	$(BIN)/pip install --quiet --requirement tools/linters.txt
	touch $@

.venv/torchops: .venv/torch $(SOURCES) setup.py pyproject.toml
	@echo "Compiling torchops. The first time takes several minutes."
	$(BIN)/pip install --quiet --no-build-isolation --editable ".[test]"
	touch $@
