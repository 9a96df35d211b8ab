PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
# Where `make serve` gets torch: pypi, cpu (PyTorch's own index) or installed (PYTHON has it).
TORCH ?= pypi

BIN := .venv/bin
# Engines spend most of their time starting, on one core, so two files run at a time.
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup
INSTALL := $(BIN)/uv pip install --python $(BIN)/python
CXX_FILES := $(wildcard kernels/*.cpp kernels/*.h kernels/*/*.cpp kernels/*/*.h kernels/*/*/*.h tests/*/*.cpp)
LIBRARY := hw_plugin/native/libkernels.so

# As patterns, the lines of requirements-serve.txt that each choice of torch leaves out.
WITHOUT_pypi := ^$$
WITHOUT_cpu := ^(nvidia|cuda)-
WITHOUT_installed := ^(nvidia-|cuda-|torch)
ifndef WITHOUT_$(TORCH)
$(error TORCH is "$(TORCH)". Set it to pypi, cpu or installed)
endif

.PHONY: install setup serve test test-threads test-emulated test-full test-vllm test-upstream lint format docs support lock wheel

# What serving needs, and no more.
install: .venv/serve-$(TORCH).stamp $(LIBRARY)

# With the tests' packages and every extra.
setup: .venv/requirements.stamp $(LIBRARY)

serve: install
	$(BIN)/vllm serve $(MODEL) --host 127.0.0.1 --port $(PORT) $(ARGS)

test: setup
	$(BIN)/python -m tests.models test
	$(PYTEST) -m "not emulated and not full" $(ARGS)

# Needs qemu-user, and the cross compiler for whichever of x86-64 and AArch64 this is not.
test-emulated: setup
	$(BIN)/pytest -m emulated $(ARGS)

# The kernel and engine tests, on far more threads than there are cores.
test-threads: setup
	for n in 3 64 192; do \
		HW_PLUGIN_THREADS=$$n $(BIN)/pytest -m "not emulated and not full" \
			$(or $(ARGS),tests/kernels tests/engine) || exit; \
	done

# One part of eight: make test-full PART=2/8
PART ?= 1/1
test-full: setup
	$(BIN)/python -m tests.models test full
	$(PYTEST) --part $(PART) --resume $(ARGS)

# vLLM's own tests, as tests/vllm_suite/chosen.toml lists them. Only they need these two packages.
test-vllm: setup
	$(INSTALL) --quiet --no-deps --target build/vllm-suite-packages pytest-asyncio==1.5.0 tblib==3.2.2
	$(BIN)/python -m tests.vllm_suite $(ARGS)

# The engine tests on another release of vLLM: make test-upstream VLLM=0.35.0
# That release, and whatever else it needs that .venv lacks, goes in a folder ahead of .venv's.
UPSTREAM = $(abspath build/upstream/$(VLLM))
test-upstream: setup
	@test -n "$(VLLM)" || { echo "Name a release, as in: make test-upstream VLLM=0.35.0"; exit 2; }
	mkdir -p $(UPSTREAM)
	cp requirements.txt $(UPSTREAM)/requirements.txt
	echo "vllm==$(VLLM)" | $(BIN)/uv pip compile --quiet pyproject.toml --all-extras --constraint - \
		--python $(BIN)/python --override overrides.txt --no-header --no-annotate \
		-o $(UPSTREAM)/requirements.txt >/dev/null
	cut -d ' ' -f 1 requirements.txt | grep -vxFf - $(UPSTREAM)/requirements.txt \
		| $(INSTALL) --quiet --compile-bytecode --no-deps --target $(UPSTREAM)/packages -r -
	PYTHONPATH=$(UPSTREAM)/packages $(PYTEST) -m "not full" $(or $(ARGS),tests/engine)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(MAKE) -s -C kernels -j2 OUT=../build/strict CXXFLAGS=-Werror

format:
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# Rewrites the table of architectures in docs/gguf.md, and the one that ends docs/hijacks.md.
docs: setup
	$(BIN)/python -c 'from hw_plugin.formats.gguf import families; print(families.markdown())' >build/table.md
	sed -i -e '/^| Family | `general/,/^$$/{/^| Family/d;/^|---/r build/table.md' -e '/^|/d;}' docs/gguf.md
	sed -i '/^| Hijack and switch/,$$d' docs/hijacks.md
	$(BIN)/hw-plugin patches --markdown >> docs/hijacks.md

# Rewrites the tables that end docs/support.md.
support: setup
	$(PYTEST) --cache-clear tests/engine
	$(BIN)/python -m tests.support

LOCK := $(BIN)/uv pip compile --quiet pyproject.toml --universal --python-version 3.11 --no-header --no-annotate
lock: $(BIN)/uv
	$(LOCK) --all-extras --override overrides.txt -o requirements.txt >/dev/null
	$(LOCK) --override overrides.txt --excludes gpu-only.txt --constraint requirements.txt >requirements-serve.txt

# auditwheel tags it for the oldest glibc that it runs on, and fails if no manylinux tag fits.
wheel: setup
	rm -rf build/wheel build/lib*
	$(BIN)/uv build --wheel --out-dir build/wheel
	PATH=$(abspath $(BIN)):$$PATH auditwheel repair --wheel-dir dist build/wheel/*.whl

$(BIN)/uv:
	$(PYTHON) -m venv $(if $(filter installed,$(TORCH)),--system-site-packages) .venv
	$(BIN)/python -m pip install --quiet --ignore-installed uv

.venv/serve-%.stamp: requirements-serve.txt | $(BIN)/uv
	grep -vE '$(WITHOUT_$*)' $< \
		| $(INSTALL) --compile-bytecode --no-deps $(if $(filter cpu,$*),--torch-backend cpu) -r -
	touch $@

.venv/requirements.stamp: requirements.txt | $(BIN)/uv
	$(INSTALL) --quiet --compile-bytecode --no-deps -r requirements.txt
	touch $@

$(LIBRARY): $(BIN)/uv pyproject.toml setup.py kernels/Makefile kernels/isas.def $(CXX_FILES)
	@echo "Compiling the kernels, which takes a few minutes the first time."
	@$(MAKE) --no-print-directory -C kernels -j$$(nproc) OUT=../build/kernels
	$(INSTALL) --quiet --no-deps --reinstall-package vllm-hw-plugin -e .
	touch $@
