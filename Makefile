# The usual jobs. Each installs the Debian or Ubuntu packages that it lacks, and says so.
#
#   make demo           build build/crossdock, then run the probe and a short benchmark
#   make test           run the tests
#   make test-cluster   run the tests that need network namespaces (root)
#   make sanitize       run the core's tests under ASan and UBSan, then under TSan
#   make lint           check formatting and run the static analysers
#   make bench          measure every speed and memory target; SUITE=node|memory|loopback|shaped|planning picks some

BUILD ?= build
CMAKE_FLAGS ?=
SUITE ?=
ROUNDS ?= 5

# $(call options,TESTS,BENCH)
options = -DCROSSDOCK_BUILD_TESTS=$(1) -DCROSSDOCK_BUILD_BENCH=$(2) $(CMAKE_FLAGS)

.PHONY: demo test test-cluster sanitize lint bench
.NOTPARALLEL:

demo:
	@scripts/install-packages build
	scripts/build "$(BUILD)" $(call options,OFF,OFF)
	"$(BUILD)/crossdock" probe --ranks 2
	"$(BUILD)/crossdock" bench --ranks 2 --tokens 128 --hidden 2048 --experts 128 --topk 8

test:
	@scripts/install-packages build test
	scripts/build "$(BUILD)" $(call options,ON,OFF)
	ctest --test-dir "$(BUILD)" --parallel "$$(nproc)" --output-on-failure --no-tests=error

test-cluster:
	@test "$$(id -u)" = 0 || { echo "These tests make network namespaces; run: sudo make test-cluster" >&2; exit 4; }
	@scripts/install-packages build test cluster
	scripts/build "$(BUILD)" $(call options,ON,OFF)
	tests/cluster/run "$(BUILD)"

sanitize:
	@scripts/install-packages build test
	scripts/sanitize "$(BUILD)-asan" address,undefined
	scripts/sanitize "$(BUILD)-tsan" thread

lint:
	@scripts/install-packages build test bench lint
	scripts/lint "$(BUILD)-lint"

bench:
	@scripts/install-packages build bench
	scripts/build "$(BUILD)" $(call options,OFF,ON)
	bench/run.py --build "$(BUILD)" --rounds $(ROUNDS) $(SUITE)
