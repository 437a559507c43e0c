PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-gpu test-installs lint stack tools

demo: .venv/.installed
	$(BIN)/distrec demo

test: .venv/.installed-dev tools
	$(BIN)/python -m compileall -q distrec
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

# The GPU tests, with Ray, DeepSpeed and NCCL, and then the GPU benchmarks. ARGS go to the benchmarks.
test-gpu: .venv/.installed-dev
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest tests/gpu
	$(BIN)/python benchmarks/gpu.py $(ARGS)

test-installs: .venv/.installed-dev
	$(BIN)/pytest -m installs $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# MinIO, Prometheus, a Ray head and the server, until Ctrl-C.
stack: .venv/.installed tools
	$(BIN)/python -m infra.stack $(ARGS)

# From conda-forge. Tests that need a program which is neither here nor on the PATH are skipped.
TOOLS := minio-server prometheus etcd kubernetes-server kubernetes-client kubernetes-helm
tools:
	@if [ ! -x .tools/bin/helm ] && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(CURDIR)/.tools --channel conda-forge $(TOOLS); \
	fi

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
