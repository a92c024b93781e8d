# Targets build .venv/ on the Python that .python-version names. To use an existing interpreter instead, with the
# dependencies already installed: make test-gpu PYTHON=python3
PYTHON_VERSION := $(shell cat .python-version)
STAMP := .venv/installed-$(PYTHON_VERSION)
ifeq ($(origin PYTHON),command line)
MDJAX := $(PYTHON) -m mdjax
require_extra =
else
PYTHON := .venv/bin/python
MDJAX := .venv/bin/mdjax
require_extra = $(STAMP)-$(1)
endif

UV := .uv/bin/uv
# test-gpu installs this extra: cuda, cuda12 or tpu. Without a driver, CUDA's gigabytes would be of no use.
ACCELERATOR ?= $(if $(shell command -v nvidia-smi),cuda,dev)
LICENCE := It learned from HAM10000 (ViDIR Group, Medical University of Vienna), MILK10k (MILK study team), ISIC 2020 \
(International Skin Imaging Collaboration) and images of the International Dermoscopy Society, all CC BY-NC 4.0, and \
from UDA and MSK (CC0), so it is not for commercial use.

.PHONY: demo test test-fast test-gpu parity lint starter

demo: $(call require_extra,dev)
	$(MDJAX) demo -o demo

test: $(call require_extra,dev)
	$(PYTHON) -m pytest -n 2 --dist loadgroup -m "not peers"

test-fast: $(call require_extra,dev)
	$(PYTHON) -m pytest -n 2 --dist loadgroup -m "not (slow or hub or real_data or peers)"

# Trains, predicts and explains on the accelerator, offline, and compares with the CPU.
test-gpu: $(call require_extra,$(ACCELERATOR))
	$(PYTHON) -m benchmarks.gpu_check --json $(or $(JSON),gpu-check.json) $(OPTIONS)

# Compares with timm and Captum. It installs PyTorch and downloads ImageNet weights.
parity: $(call require_extra,dev) $(call require_extra,peers)
	$(PYTHON) -m pytest -m peers

lint: $(call require_extra,dev)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(shell command -v $(PYTHON)))lint-imports

# Trains the starter model again: make starter DATA="HAM10000 clinics" SPLITS="ham.csv clinics.csv" OPTIONS=--no-test
starter: $(call require_extra,dev)
	$(MDJAX) train configs/best.toml $(DATA:%=--data %) $(SPLITS:%=--splits %) $(OPTIONS) -o runs/starter
	$(MDJAX) pack runs/starter -o runs/starter-packed --licence "$(LICENCE)"
	rm -rf mdjax/starter runs/starter-packed/.mdjax-outputs.jsonl && mv runs/starter-packed mdjax/starter

$(STAMP)-%: pyproject.toml | .venv/bin/python$(PYTHON_VERSION) $(UV)
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable ".[$*]"
	touch $@

# uv downloads a Python only if it finds none installed.
.venv/bin/python$(PYTHON_VERSION): | $(UV)
	@$(UV) venv --quiet --clear --python $(PYTHON_VERSION) .venv || { \
	  echo "error: Python $(PYTHON_VERSION) was neither found nor downloaded. Install it from your package manager" \
	    "or https://www.python.org/downloads/, and run make again." >&2; exit 1; }

$(UV):
	python3 -m venv .uv
	.uv/bin/python -m pip install --quiet uv
