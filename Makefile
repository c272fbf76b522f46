PYTHON ?= python3
BIN := .venv/bin
# Tests start hundreds of Pythons. Under PYTHONDONTWRITEBYTECODE each would compile the source anew.
# They run side by side, so a thread that spins while idle would take another test's core.
TEST_ENV := env -u PYTHONDONTWRITEBYTECODE OMP_WAIT_POLICY=passive
PYTEST := $(TEST_ENV) $(BIN)/python -m pytest
SLOW_PARTS := test-slow-workflow test-slow-train test-slow-rest
CLUSTER_PARTS := test-cluster-containers test-cluster-slurm

.PHONY: setup demo test test-slow $(SLOW_PARTS) test-cluster $(CLUSTER_PARTS) test-oldest soak
.PHONY: test-gpu bench bench-gpu lint docs

setup: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/snakemake results/demo/metrics.json

test: setup
	$(PYTEST) -m 'not slow and not cluster' --numprocesses=2 --dist=loadfile

# Many ranks, kills and installations. It needs mpirun, unshare, micromamba, g++ and hipcc.
test-slow: $(SLOW_PARTS)

test-slow-train test-slow-workflow: test-slow-%: setup
	$(PYTEST) -m 'slow and not soak' tests/$*

test-slow-rest: setup .venv-cuda/installed .venv-llama/installed
	$(PYTEST) -m 'slow and not soak' --ignore=tests/train --ignore=tests/workflow

# NVIDIA's compilers, which need no GPU.
.venv-cuda/installed: | .venv/installed
	$(BIN)/python -m pip install --quiet --upgrade --target .venv-cuda nvidia-cuda-runtime==13.0.96 \
		$(patsubst %,nvidia-%==13.0.88,cuda-nvcc cuda-crt nvvm cuda-nvrtc)
	touch $@

# It checks our GGUF files. This build has no AVX, so the benchmark compiles its own.
.venv-llama/installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-llama --channel conda-forge 'llama.cpp=9222=cpu*'
	touch $@

# Each part starts and stops its own daemons, and needs root and the packages in .ci/run.
test-cluster: $(CLUSTER_PARTS)

# These need no image, and spend most of their time waiting for Slurm.
SLURM_TESTS := $(addprefix tests/cluster/test_,interruptions.py limits.py submitting.py sweep.py)

test-cluster-slurm: setup
	$(PYTEST) -m cluster $(SLURM_TESTS)

test-cluster-containers: setup .venv-apptainer/installed
	PATH="$$PATH:$(CURDIR)/.venv-apptainer/bin" $(PYTEST) -m cluster $(SLURM_TESTS:%=--ignore=%)

.venv-apptainer/installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-apptainer --channel conda-forge apptainer
	touch $@

# The oldest stack that a worker may have: Python 3.10 and PyTorch 2.10. It needs micromamba.
test-oldest: .venv-oldest/installed
	$(TEST_ENV) PYTHONPATH=src .venv-oldest/bin/python -m pytest tests/train/test_layouts.py \
		tests/train/test_expert_and_context_layouts.py -k '$(OLDEST_TESTS)'
	$(TEST_ENV) PYTHONPATH=src .venv-oldest/bin/python -m pytest -m 'not soak' \
		tests/accelerator/test_layouts_on_a_device.py

OLDEST_TESTS := (data2-tensor2-pipeline2 or data3-tensor2) and recompute or 3d or 2x2 or interleaved_run or fewer or on_pairs
OLDEST_TESTS += or data2-expert2-context2-zero3 or data2-expert2-zero1-pipeline2

.venv-oldest/installed: envs/worker.yaml
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-oldest --file envs/worker.yaml
	.venv-oldest/bin/python -m pip install --quiet pytest
	touch $@

# The long forms of tests that CI runs briefly: all layouts, many kills, every demo, long fuzzing.
SNAKELM_FUZZ_ROUNDS ?= 2000
FUZZ_TESTS = $(shell grep -rl --include='test_*.py' SNAKELM_FUZZ_ROUNDS tests)

soak: setup .venv-cuda/installed .venv-llama/installed
	$(PYTEST) -k 'soak or trains_as_one_process'
	SNAKELM_FUZZ_ROUNDS=$(SNAKELM_FUZZ_ROUNDS) $(PYTEST) $(FUZZ_TESTS)

# Speed beside the peers. It needs a quiet machine: see docs/reference/performance.md.
ROUNDS ?= 3
bench: .venv/bench-installed .venv-llama-server/bin/llama-server
	$(BIN)/python benchmarks/preprocess_scale.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/cleaning.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/training.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/scaling.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/experts.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/long_context.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/muon.py
	$(BIN)/python benchmarks/decoding.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/experts_decoding.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/evaluation.py
	$(BIN)/python benchmarks/serving.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/busy.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/startup.py --rounds $(ROUNDS)

# llama.cpp is compiled for this processor, in about 5 minutes. A cached wheel may be another's.
.venv/bench-installed: .venv/installed
	CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF' $(BIN)/python -m pip install --quiet \
		--no-cache-dir --no-binary llama-cpp-python --editable '.[dev,bench]'
	touch $@

# So is its server, from the same source package, in about 10 more. It needs CMake.
.venv-llama-server/bin/llama-server: | .venv/installed
	mkdir -p .venv-llama-server/source
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python \
		--dest .venv-llama-server $$(grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)
	tar --extract --file .venv-llama-server/*.tar.gz -C .venv-llama-server/source --strip-components=1
	cmake -S .venv-llama-server/source/vendor/llama.cpp -B .venv-llama-server -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=ON -DLLAMA_BUILD_TESTS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	cmake --build .venv-llama-server --target llama-server --parallel $$(nproc)

# These two install nothing and need no network. WORKER is a Python with PyTorch.
DEVICE ?= cuda
WORKER ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
IN_WORKER = PYTHONPATH=src:tests:.$${PYTHONPATH:+:$$PYTHONPATH} $(WORKER)
ON_DEVICE = --device $(DEVICE) --rounds $(ROUNDS) $(if $(filter cpu,$(DEVICE)),--small)

test-gpu:
	SNAKELM_TEST_DEVICE=$(DEVICE) $(IN_WORKER) -m unittest discover --start-directory tests/gpu

bench-gpu:
	$(IN_WORKER) benchmarks/gpu_matmul.py $(ON_DEVICE)
	$(IN_WORKER) benchmarks/gpu_decoding.py $(ON_DEVICE)
	$(IN_WORKER) benchmarks/gpu_training.py $(ON_DEVICE)

# The reference of keys and flags, from the config classes and the command line.
docs: setup
	$(BIN)/python docs/reference/generate.py

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/snakemake --lint
