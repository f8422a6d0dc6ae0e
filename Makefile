# Each target does its own set-up. Environments are rebuilt when pyproject.toml changes.
PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/lightning-prof
BIN := .venv/bin
# For development only: the package itself takes any torch from 2.6.
TORCH := torch==2.13.0

# A Python of the given version from PATH or pyenv, else the default one.
python = $(shell for p in python$(1) $${PYENV_ROOT:-$$HOME/.pyenv}/versions/$(1).*/bin/python; do \
	$$p -c '' 2>/dev/null && echo $$p && exit; done; echo $(PYTHON))
# The environments outside the checkout serve every clone, so they hold the dependencies and not the package.
define environment
	test -x $(CACHE)/$(1)/bin/python || $(2) -m venv $(CACHE)/$(1)
	cmp -s pyproject.toml $(CACHE)/$(1)/pyproject.toml || { $(CACHE)/$(1)/bin/pip install -q $(3) '.[test]' && \
		$(CACHE)/$(1)/bin/pip uninstall -qy lightning-prof && rm -rf build && cp pyproject.toml $(CACHE)/$(1)/; }
endef
# Without these, a Trainer beside torch_xla asks a cloud metadata server.
XLA := PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v4-8 PYTHONPATH=$(CURDIR) $(CACHE)/xla/bin/python

# Tests that start whole jobs, each in processes of its own. The other versions of torch run only the last two files.
SLOW ?= cli stage/test_ranks.py test_examples.py test_wheel.py
JOBS := $(SLOW) stage/test_hangs.py probes/memory/test_allocation.py

.PHONY: demo test test-jobs lint test-xla test-oldest test-gpu gpu-wheels bench bench-reading bench-scale bench-verdicts bench-tuning bench-xla xla-environment

.venv/demo: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH) -e '.[demo]'
	touch $@

.venv/dev: .venv/demo
	$(BIN)/pip install -q $(TORCH) -e '.[dev]'
	touch $@

demo: .venv/demo
	$(BIN)/lightning-prof demo

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 $(JOBS:%=--ignore=tests/%) $(PYTEST)

test-jobs: .venv/dev
	$(BIN)/pytest -n 2 $(JOBS:%=tests/%) $(PYTEST)

# It uses the machine's own Python, torch and Lightning, installs nothing, and needs no network.
test-gpu:
	$(PYTHON) .ci/gpu.py

# For a GPU machine that lacks our other dependencies. Run it where there is a network, and copy the checkout over.
GPU_PYTHON ?= 3.12
GPU_LACKS ?= cloudpickle msgspec psutil pyarrow pyinstrument nvidia-ml-py pytest pluggy iniconfig pygments
gpu-wheels:
	$(PYTHON) -m pip download -q -d wheels --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) \
		$(patsubst %,--platform manylinux%_x86_64,_2_28 _2_17 2014 2010) $(GPU_LACKS)

xla-environment:
	$(call environment,xla,$(call python,3.12),torch==2.9.0 torch_xla==2.9.0 xprof)

# The rest of the suite follows, on an older torch and a newer Python, without the files that start many processes
# (SLOW= adds them). It needs a process of its own: autograd refuses a device that appears after its first backward.
test-xla: xla-environment
	$(XLA) -m pytest -m xla --require xla $(PYTEST)
	$(XLA) -m pytest -m "not xla" -n 2 $(SLOW:%=--ignore=tests/%) $(PYTEST)

# The least versions that pyproject.toml allows.
test-oldest:
	$(call environment,oldest,$(call python,3.10),-c .ci/oldest.txt)
	PYTHONPATH=$(CURDIR) $(CACHE)/oldest/bin/python -m pytest -n 2 $(SLOW:%=--ignore=tests/%) $(PYTEST)

bench: .venv/dev
	$(call environment,traceml,$(PYTHON),$(TORCH) traceml-ai transformers)
	$(BIN)/python benchmarks/action.py
	$(BIN)/python benchmarks/sampling.py
	$(BIN)/python benchmarks/step.py --traceml-python $(CACHE)/traceml/bin/python
	$(BIN)/python benchmarks/step.py --after 60 --profilers ours:SimpleProfiler --jobs resnet18 distilgpt2 --rounds 4

bench-reading: .venv/dev
	test -x $(CACHE)/hta/bin/python || $(PYTHON) -m venv $(CACHE)/hta
	$(CACHE)/hta/bin/pip install -q HolisticTraceAnalysis 'pandas<3'
	$(BIN)/python benchmarks/reading.py --hta-python $(CACHE)/hta/bin/python

bench-scale: .venv/dev
	$(BIN)/python benchmarks/soak.py ours:SimpleProfiler --steps 1000000
	$(BIN)/python benchmarks/soak.py lightning:SimpleProfiler --steps 100000
	$(BIN)/python benchmarks/launch.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/ending.py
	$(BIN)/python benchmarks/traces.py

bench-verdicts: .venv/dev
	$(BIN)/python benchmarks/verdicts.py
	$(BIN)/python benchmarks/verdicts.py --advice
	$(BIN)/python benchmarks/causes.py
	$(BIN)/python benchmarks/healthy.py
	$(BIN)/python benchmarks/gate.py

bench-tuning: .venv/dev
	$(BIN)/python benchmarks/tuning.py

bench-xla: xla-environment
	$(XLA) benchmarks/action.py
	$(XLA) benchmarks/verdicts.py --xla
