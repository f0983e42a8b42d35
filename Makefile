# A thin wrapper around CMake. docs/contributing.md describes the targets.
PG_CONFIG ?= pg_config
BUILD ?= build
JOBS ?= $(shell nproc)
VERSIONS ?= 15 16 17 18
# For example TEST_FLAGS=--gtest_filter='Roles.*'
TEST_FLAGS ?=

BUILD_PACKAGES = g++ cmake ninja-build libfmt-dev
TEST_PACKAGES = libgtest-dev libgmock-dev libpq-dev
LINT_PACKAGES = git clang-format clang-tidy shellcheck mypy

WITH_CLUSTER = scripts/with-cluster.sh $(BUILD)
# $(call build,DIRECTORY,PG_CONFIG,OPTIONS,TARGETS)
build = cmake -S . -B $(1) -G Ninja --log-level=WARNING -DPG_CONFIG="$$(command -v $(2))" $(3) && \
        cmake --build $(1) --parallel $(JOBS) --target $(4)
STRICT = -DPG_TRICKLE_TESTS=ON -DPG_TRICKLE_WERROR=ON

.PHONY: all install clean build-packages test-packages test-programs demo test test-versions test-upgrade lint
.NOTPARALLEL:

all:
	$(call build,$(BUILD),$(PG_CONFIG),,pg_trickle)

install: all
	cmake --install $(BUILD)

clean:
	rm -rf build build-*

build-packages:
	@scripts/install-packages.sh $(BUILD_PACKAGES)
	@scripts/install-server.sh $(PG_CONFIG)

test-packages: build-packages
	@scripts/install-packages.sh $(TEST_PACKAGES)

test-programs: test-packages
	$(call build,$(BUILD),$(PG_CONFIG),$(STRICT),all)

demo: build-packages all
	@$(WITH_CLUSTER) scripts/demo.sh

test: test-programs
	$(BUILD)/unit_tests --gtest_brief=1
	$(WITH_CLUSTER) $(BUILD)/server_tests $(TEST_FLAGS)

# The tests are only clients, so one build of them serves every version.
test-versions: $(addprefix test-,$(VERSIONS))

test-1%: test-programs module-1%
	scripts/with-cluster.sh build-1$* $(BUILD)/server_tests $(TEST_FLAGS)

test-upgrade: all module-18
	$(WITH_CLUSTER) test/upgrade.sh build-18

module-%: build-packages
	bin=$$(scripts/conda-package.sh postgresql=$*) && \
	$(call build,build-$*,$$bin/pg_config,-DPG_TRICKLE_WERROR=ON,pg_trickle)

lint: test-packages
	@scripts/install-packages.sh $(LINT_PACKAGES)
	scripts/lint.sh "$$(command -v $(PG_CONFIG))"

-include bench/targets.mk
