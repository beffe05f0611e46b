# The usual jobs. Each installs the Debian or Ubuntu packages that it lacks, and says so.
#
#   make demo           build build/crossdock, then run the probe and a short benchmark
#   make test           test the library, the program and both Python distributions, which it leaves in .venv
#   make test-cuda      test the CUDA kernels and their host code on a stand-in driver; needs nvcc, and no GPU
#   make test-frameworks  test Transformers, Megatron's gate, Ray, the deployment files and the manual's commands
#   make wheel          build wheels that need no compiler into dist/, with micromamba; PYTHONS=3.12 builds only that one
#   make test-wheel     install those wheels, and the last commit from git, outside the checkout, and run the example
#   make test-callers   run the dispatchers of the newest frameworks on our deep_ep; CALLERS="vllm sglang" picks some
#   make test-cluster   run the tests that need network namespaces (root)
#   make test-verbs     run the tests of verbs on Soft-RoCE in an emulated guest; REPEATS=10 runs longer
#   make sanitize       run the core's tests under ASan and UBSan, then under TSan; SKIP=REGEX leaves some out
#   make soak           check a million random calls and 200 kills; SOAK="--seed 2" passes options (docs/development.md)
#   make fuzz           fuzz every parser under libFuzzer; EFFORT=100 runs longer, and TARGETS="yaml csv" picks some
#   make gpu-kit        pack build/gpu-kit, which tests and times any GPU; KIT_PYTHON=python3.13 is for another Python
#   make lint           check formatting and run the static analysers
#   make bench          measure speed and memory; SUITE="node python" picks some (bench/README.md)

BUILD ?= build
VENV ?= .venv
CMAKE_FLAGS ?=
SUITE ?=
ROUNDS ?= 5
SKIP ?=
REPEATS ?= 1
SOAK ?=
EFFORT ?= 10
TARGETS ?=
PYTHONS ?= 3.10 3.11 3.12
CALLERS ?= megatron-core torchtitan nemo-automodel vllm sglang
KIT_PYTHON ?= python3.12

# $(call options,TESTS,BENCH,PYTHON)
options = -DCROSSDOCK_BUILD_TESTS=$(1) -DCROSSDOCK_BUILD_BENCH=$(2) -DCROSSDOCK_BUILD_PYTHON=$(3) $(CMAKE_FLAGS)
interpreter = -DPython_EXECUTABLE="$$(cd "$(VENV)" && pwd)/bin/python"
ctest = ctest --test-dir "$(BUILD)" --parallel "$$(nproc)" --output-on-failure --no-tests=error
frameworks = $(addprefix tests/python/,deploy docs hf ray_jobs training)

.PHONY: demo test-build test test-cuda test-frameworks gpu-kit test-gpu bench-gpu
.PHONY: wheel test-wheel test-callers test-cluster test-verbs sanitize sanitize-build soak fuzz lint bench
.NOTPARALLEL:
# Otherwise every process compiles PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

demo:
	@scripts/install-packages build
	scripts/build "$(BUILD)" $(call options,OFF,OFF,OFF)
	"$(BUILD)/crossdock" probe --ranks 2
	"$(BUILD)/crossdock" bench --ranks 2 --tokens 128 --hidden 2048 --experts 128 --topk 8

test-build:
	@scripts/install-packages build test python
	scripts/python-env "$(VENV)"
	scripts/build "$(BUILD)" $(call options,ON,OFF,ON) $(interpreter)
	scripts/python-install "$(VENV)" "$(BUILD)"

test: test-build
	$(ctest) --label-exclude cuda
	"$(VENV)/bin/pytest" $(addprefix --ignore=,$(frameworks))

test-cuda: test-build
	@grep -qx CROSSDOCK_HAS_CUDA:INTERNAL=ON "$(BUILD)/CMakeCache.txt" || { echo "These tests need nvcc 12.4 or later" >&2; exit 4; }
	$(ctest) --label-regex cuda

test-frameworks: test-build
	"$(VENV)/bin/pytest" $(frameworks)

wheel:
	scripts/wheel "$(BUILD)-wheel" dist $(PYTHONS)

test-wheel: wheel
	@scripts/install-packages build python
	scripts/test-wheel dist

test-callers:
	@scripts/install-packages build
	tests/python/callers/run "$(BUILD)-callers" $(CALLERS) -- -DCROSSDOCK_CUDA=OFF $(CMAKE_FLAGS)

test-cluster:
	@test "$$(id -u)" = 0 || { echo "These tests make network namespaces; run: sudo make test-cluster" >&2; exit 4; }
	@scripts/install-packages build test cluster
	scripts/build "$(BUILD)" $(call options,ON,OFF,OFF)
	tests/cluster/run "$(BUILD)"

test-verbs:
	@scripts/install-packages build test verbs
	scripts/build "$(BUILD)" $(call options,ON,OFF,OFF)
	tests/verbs/run "$(BUILD)" $(REPEATS)

sanitize-build:
	@scripts/install-packages build test
	scripts/sanitize "$(BUILD)-asan" address,undefined --build-only
	scripts/sanitize "$(BUILD)-tsan" thread --build-only

sanitize: sanitize-build
	scripts/sanitize "$(BUILD)-asan" address,undefined $(if $(SKIP),--exclude-regex "$(SKIP)")
	scripts/sanitize "$(BUILD)-tsan" thread $(if $(SKIP),--exclude-regex "$(SKIP)")

soak:
	@scripts/install-packages build test
	scripts/configure "$(BUILD)" -DCROSSDOCK_BUILD_TESTS=ON $(CMAKE_FLAGS)
	cmake --build "$(BUILD)" --parallel "$$(nproc)" --target crossdock_soak
	"$(BUILD)/tests/soak/crossdock_soak" $(SOAK)

fuzz:
	@scripts/install-packages build test fuzz
	scripts/fuzz "$(BUILD)-fuzz" $(EFFORT) $(TARGETS)

lint:
	@scripts/install-packages build test bench lint python
	scripts/python-env "$(VENV)"
	scripts/lint "$(BUILD)-lint" "$(VENV)"

bench:
	@scripts/install-packages build bench python
	scripts/python-env "$(VENV)"
	scripts/build "$(BUILD)" $(call options,OFF,ON,ON) $(interpreter)
	scripts/python-install "$(VENV)" "$(BUILD)"
	bench/run.py --build "$(BUILD)" --python "$(VENV)/bin/python" --rounds $(ROUNDS) $(SUITE)

gpu-kit:
	@scripts/install-packages build test python
	PYTHON="$(KIT_PYTHON)" scripts/python-env "$(BUILD)-kit/venv" --requirement tests/cuda/kit/requirements.txt
	scripts/configure "$(BUILD)-kit" -DCROSSDOCK_CUDA=ON $(call options,ON,OFF,ON) \
	  -DPython_EXECUTABLE="$$(cd "$(BUILD)-kit/venv" && pwd)/bin/python"
	tests/cuda/kit/pack "$(BUILD)-kit" "$(BUILD)-kit/venv" "$(BUILD)/gpu-kit"

test-gpu: gpu-kit
	"$(BUILD)/gpu-kit/run" --report "$(BUILD)/gpu-report.md" smoke everything

bench-gpu: gpu-kit
	"$(BUILD)/gpu-kit/bin/crossdock-bench-gpu"
