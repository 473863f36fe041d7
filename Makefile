# Each target installs what it needs into $(VENV), and compiles what has changed.
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
# With a process on every core, idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(RUN) -m pytest -q -n auto --dist loadgroup

.PHONY: build test sweeps optional-packages test-torch demo examples lint sanitize benchmark gpu
.PHONY: docs wheel macos windows clean

build: $(VENV)/group-build
	$(RUN) setup.py --quiet build_ext --inplace

test: build $(VENV)/group-test
	$(PYTEST) -m 'not sweep' $(ARGS)

sweeps: build $(VENV)/group-test
	$(PYTEST) -m sweep $(ARGS)

# `make test` skips the tests of PyTorch, Dask and the examples until these are installed.
optional-packages: $(VENV)/group-torch $(VENV)/group-dask $(VENV)/group-examples
optional-packages: $(VENV)/skimage-tests-ready

# The adapter's tests on one release of PyTorch, in a separate environment.
test-torch: TORCH_VENV = $(VENV)/torch-$(TORCH)
test-torch: build
	$(if $(TORCH),,$(error Name a release, as in: make test-torch TORCH=2.11.0))
	$(MAKE) VENV=$(TORCH_VENV) $(TORCH_VENV)/ready
	$(TORCH_VENV)/bin/python -m pip install --quiet torch==$(TORCH) --group portable --group torch-tools
	OMP_WAIT_POLICY=passive $(TORCH_VENV)/bin/python -m pytest -q -n auto tests/pytorch $(ARGS)

demo: build $(VENV)/group-demo
	$(RUN) -m examples.filter_bank $(ARGS)

sanitize: $(VENV)/group-build $(VENV)/group-test
	PYTHON=$(RUN) tests/sanitize.sh $(ARGS)

examples: build $(VENV)/group-examples
	set -e; for name in classify digits reaction_diffusion audio fill_gaps skimage_pipeline; do $(RUN) -m examples.$$name; done

docs: $(VENV)/group-docs
	$(RUN) -m mkdocs build --strict --quiet

wheel: $(VENV)/group-wheel $(if $(filter quick,$(ARGS)),build)
	.ci/wheel $(RUN) $(ARGS)

macos: $(VENV)/group-cross
	.ci/macos $(abspath $(RUN))

windows: $(VENV)/group-cross
	.ci/windows $(abspath $(RUN)) $(ARGS)

benchmark: build $(VENV)/group-benchmark
	$(RUN) -m benchmarks $(ARGS)

gpu: build $(VENV)/group-test $(VENV)/group-demo $(VENV)/group-torch
	$(RUN) -m tests.gpu $(ARGS)

lint: $(VENV)/group-build $(VENV)/group-lint $(VENV)/group-torch $(VENV)/group-dask
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	PATH="$(abspath $(VENV))/bin:$$PATH" cython-lint $$(find convlib tests -name '*.pyx' -o -name '*.pxd')
	$(RUN) -m mypy
	$(VENV)/bin/clang-format --dry-run --Werror convlib/_cuda/*/*.cu* tests/gpu/*.h tests/gpu/*.cpp

clean:
	rm -rf build dist site *.egg-info
	find convlib -name '*.so' -delete

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet 'pip>=25.1'
	touch $@

$(VENV)/group-%: pyproject.toml $(VENV)/ready
	$(RUN) -m pip install --quiet --group $*
	touch $@

# This release of scikit-image must not replace the one that the examples use.
$(VENV)/skimage-tests-ready: pyproject.toml $(VENV)/ready
	$(RUN) -m pip install --quiet --upgrade --no-deps --target $(VENV)/skimage-tests --group skimage-tests
	touch $@
