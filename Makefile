# make demo [TEXT=file]          trains a small language model on two processes
# make test [SLOW=1] [ARGS=...]  runs the tests; SLOW=1 includes the slow ones, and ARGS goes to pytest
# make build                     builds the libraries in place, in python_shim/
# make wheel [TORCH="X Y"]       writes a wheel for any recent Linux and those releases of torch to dist/
# make lint                      checks format, style and types
# make benchmark [ARGS=...]      measures speed on simulated hosts, and rewrites docs/performance.md
# make gpu-check [ARGS=stages]   builds and tests on this machine's GPUs; ARGS=--installed checks a wheel instead
# make gpu-figures [ARGS=...]    measures speed and accuracy on them, and rewrites the tables of docs/gpu.md
#
# Those two install nothing. The others install what they need into VENV. CMAKE_ARGS goes to CMake.

VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)

BIN := $(abspath $(VENV))/bin
PYTHON := $(BIN)/python
export PATH := $(BIN):$(PATH)
export PYTHONPATH := $(CURDIR)/python_shim$(if $(PYTHONPATH),:$(PYTHONPATH))

SOURCES = git ls-files --cached --others --exclude-standard

.PHONY: build configure demo test benchmark accuracy gpu-check gpu-figures wheel lint clean needs-run needs-test needs-lint needs-benchmark

build: configure
	cmake --build $(BUILD) --parallel $(JOBS) --target cgx_libraries

configure: needs-run
	cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(PYTHON) -DCGX_TESTS=AUTO $(CMAKE_ARGS)

demo: build
	$(PYTHON) examples/language_model.py $(if $(TEXT),--text "$(TEXT)") $(ARGS)

WITH_SLOW = $(filter-out 0,$(SLOW))
# Many tests sleep, or wait for one process to start, so more of them run at once than there are cores.
AT_ONCE = $(shell expr $(JOBS) + 2)
WORKERS = -n $(AT_ONCE) --maxprocesses 8 --dist loadfile

test: needs-test $(VENV)/optional $(if $(WITH_SLOW),$(VENV)/frameworks) configure
	cmake --build $(BUILD) --parallel $(JOBS) --target cgx_libraries cgx_tests
	ctest --test-dir $(BUILD) --output-on-failure --parallel $(AT_ONCE)
	$(PYTHON) -m pytest $(WORKERS) $(if $(WITH_SLOW),,-m "not slow") $(ARGS)

benchmark: needs-benchmark $(VENV)/optional build
	$(PYTHON) benchmarks/run.py $(ARGS)

accuracy: needs-benchmark build
	$(PYTHON) benchmarks/accuracy/run.py $(ARGS)

gpu-check:
	tests/tools/gpu-check $(ARGS)

gpu-figures:
	tests/tools/gpu-check $(ARGS) build figures

wheel:
	distribution/make-wheel $(TORCH)

lint: needs-lint
	$(SOURCES) '*.cpp' '*.h' '*.cu' '*.cuh' | xargs clang-format --dry-run --Werror
	$(SOURCES) | xargs grep -lsI '^#!/usr/bin/env python' | xargs ruff check .
	$(SOURCES) | xargs grep -lsI '^#!/usr/bin/env python' | xargs ruff format --check .
	mypy

clean:
	rm -rf $(BUILD) python_shim/lightning_cgx/*.so python_shim/lightning_cgx/_build.json

$(PYTHON):
	python3 -m venv $(VENV)

# Installs a dependency group of pyproject.toml, once. A torch that is already there stays.
needs-run needs-test needs-lint needs-benchmark: needs-%: $(VENV)/.lightning-cgx-%
$(VENV)/.lightning-cgx-%: pyproject.toml | $(PYTHON)
	$(PYTHON) -m pip install --quiet "pip>=25.1"
	@echo "Installing packages into $(VENV). With torch, that is a few GB."
	$(PYTHON) -m pip install --quiet --group $*
	@cmake --version 2>&1 | grep -qE 'version (3\.(2[2-9]|3)|[4-9])' || $(PYTHON) -m pip install "cmake>=3.22"
	@ninja --version >/dev/null 2>&1 || $(PYTHON) -m pip install ninja
	@touch $@ $(VENV)/.lightning-cgx-run

$(VENV)/optional: | needs-test
	$(PYTHON) -m pip install --quiet --group optional --target $@

# With --prefix, unlike --target, pip does not install a second torch.
$(VENV)/frameworks: pyproject.toml | needs-test
	rm -rf $@
	$(PYTHON) -m pip install --quiet --no-warn-script-location --group frameworks --prefix $@
