# Each target sets up what it needs in $(VENV). Choose the interpreter with PYTHON=python3.13.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev

# Those that lean hardest on JAX, Flax and Orbax.
CORE_TESTS = tests/attacks/test_pgd.py tests/attacks/test_pytrees.py tests/compatibility/test_stored_runs.py \
	tests/evaluation/test_evaluate.py tests/kernels tests/models/test_layers.py \
	tests/runtime/test_storage.py tests/training/test_loop.py tests/training/test_step.py

# By default xdist starts last the files with the fewest tests, which are among the longest.
PYTEST = $(VENV)/bin/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

comma := ,
INSTALLED = $(VENV)/.installed-$(subst $(comma),-,$(EXTRAS))

.PHONY: quickstart fast study mixers test test-core test-slow test-gpu-compiler lint install install-gpu-compiler

quickstart: install
	$(VENV)/bin/python launch.py --config=configs/quickstart.py

fast: install
	$(VENV)/bin/python launch.py --config=configs/cifar10_fast.py

study: install
	$(VENV)/bin/python launch.py sweep --study=quickstart --config.eval.corruptions --workdir=runs/study

mixers: install
	$(VENV)/bin/python launch.py sweep --study=mixers
	$(VENV)/bin/python launch.py transfer runs/mixers --output=runs/mixers-transfer

test: install
	$(PYTEST)

test-core: install
	$(PYTEST) $(CORE_TESTS)

test-slow: install
	$(PYTEST) -m 'slow and not exhaustive'

test-gpu-compiler: install-gpu-compiler
	$(VENV)-gpu-compiler/bin/python -m pytest -n 2 -m gpu_compiler tests/test_compile_for_gpu.py

# Apart, since JAX looks for a GPU wherever its CUDA plugin is installed.
install-gpu-compiler:
	$(MAKE) install VENV=$(VENV)-gpu-compiler EXTRAS=dev,gpu-compiler

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("arobust needs Python 3.11 or newer: pass PYTHON=python3.11 to make.")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
