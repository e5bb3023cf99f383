VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PROTOC := $(BIN)/python -m grpc_tools.protoc -I proto
# One BLAS thread for each test process, as job processes have.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
PROTOS := $(wildcard proto/whyserve/v1/*.proto)
STUBS_TO = $(PROTOC) --python_out=$(1) --pyi_out=$(1) $(PROTOS) && \
	$(PROTOC) --grpc_python_out=$(1) proto/whyserve/v1/explainer.proto
PEERS := $(patsubst benchmarks/peers/%.txt,build/peers/%/.installed,$(wildcard benchmarks/peers/*.txt))

.PHONY: demo test test-all check stubs reference bench

demo: $(VENV)/.installed $(VENV)/.kernels
	$(BIN)/whyserve demo

test: $(VENV)/.extra-test $(VENV)/.kernels
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.extra-test $(VENV)/.extra-s3 $(VENV)/.extra-gcs $(VENV)/.extra-import $(VENV)/.kernels
	$(PYTEST)

check: $(VENV)/.extra-check
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf format --diff --exit-code proto
	rm -rf build/stubs && mkdir -p build/stubs && $(call STUBS_TO,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/whyserve/v1 clients/whyserve/v1
	$(BIN)/python scripts/reference_docs.py --check

stubs: $(VENV)/.extra-check
	$(call STUBS_TO,clients)

reference: stubs
	$(BIN)/python scripts/reference_docs.py

bench: $(VENV)/.extra-bench $(VENV)/.kernels $(PEERS)
	$(BIN)/python -m benchmarks

# An environment of another Python version is replaced.
$(VENV)/.python: .python-version
	@scripts/find_python.sh $(BIN)/python >/dev/null 2>&1 || \
		{ python=$$(scripts/find_python.sh "$(PYTHON)") && "$$python" -m venv --clear $(VENV); }
	@touch $@

# An editable install has no bytecode. Under PYTHONDONTWRITEBYTECODE, each process would compile the source again.
$(VENV)/.installed: pyproject.toml constraints.txt $(VENV)/.python
	$(PIP) --editable .
	$(BIN)/python -m compileall -q clients explainers server
	touch $@

$(VENV)/.extra-%: $(VENV)/.installed
	$(PIP) --editable ".[$*]"
	touch $@

# A peer that needs other versions than ours has an environment of its own, listed in full.
build/peers/%/.installed: benchmarks/peers/%.txt | $(VENV)/.python
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-deps --requirement $<
	touch $@

# PyTorch's CPU build comes from conda-forge. That of pip brings gigabytes of CUDA.
build/peers/%/.installed: benchmarks/peers/%.conda
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge $$(cat $<)
	touch $@

# Numba's cache does not notice when a kernel that another file calls has changed.
$(VENV)/.kernels: $(shell grep -rl --include='*.py' njit explainers server) | $(VENV)/.python
	find explainers server -name '*.nb[ci]' -delete
	touch $@
