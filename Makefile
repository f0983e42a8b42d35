# A thin wrapper around CMake. docs/contributing.md describes the targets.
PG_CONFIG ?= pg_config
BUILD ?= build
JOBS ?= $(shell nproc)
VERSIONS ?= 15 16 17 18
# For example TEST_FLAGS=--gtest_filter='Roles.*'
TEST_FLAGS ?=
# For example BENCH_FLAGS='--scale 100 --clients 8'
BENCH_FLAGS ?=
FUZZ_SECONDS ?= 60
# The one that sees Debian's packages.
PYTHON ?= /usr/bin/python3
# The commits of the releases, from each of which test-update starts. The newest is last.
RELEASES = 92cdd14 cf894e7
# The oldest server that the library accepts.
OLDEST = 15.8

BUILD_PACKAGES = g++ cmake ninja-build libfmt-dev
# Only the system's own servers have a package of pgaudit.
PGAUDIT_PACKAGE = $(shell $(PG_CONFIG) --bindir | sed -nE 's|^/usr/lib/postgresql/([0-9]+)/bin$$|postgresql-\1-pgaudit|p')
TEST_PACKAGES = libgtest-dev libgmock-dev libpq-dev python3 $(PGAUDIT_PACKAGE)
SERVER_BUILD_PACKAGES = bison flex bzip2 pkg-config libicu-dev liblz4-dev libxml2-dev zlib1g-dev
LINT_PACKAGES = git clang-format clang-tidy shellcheck mypy python3-typeshed
SERVER_MAJOR = $(shell $(PG_CONFIG) --version | grep -oE '[0-9]+' | head -1)
EXTENSION_PACKAGES = $(addprefix postgresql-$(SERVER_MAJOR)-,hll tdigest repack)
INTEGRATION_PACKAGES = curl git jq pgbouncer prometheus prometheus-postgres-exporter \
                       ruby-activerecord ruby-pg python3-alembic python3-django python3-psycopg2 python3-venv \
                       postgresql-$(SERVER_MAJOR)-postgis-3 $(if $(shell command -v npm),,npm)

WITH_CLUSTER = scripts/with-cluster.sh $(BUILD)
# $(call server_tests,DIRECTORY) shares the tests out among clusters that run side by side.
server_tests = seq 0 $$(($(JOBS) - 1)) | GTEST_TOTAL_SHARDS=$(JOBS) xargs -P $(JOBS) -I @@ \
               env GTEST_SHARD_INDEX=@@ scripts/with-cluster.sh $(1) $(BUILD)/server_tests $(TEST_FLAGS)
# $(call build,DIRECTORY,PG_CONFIG,OPTIONS,TARGETS)
build = cmake -S . -B $(1) -G Ninja --log-level=WARNING -DPG_CONFIG="$$(command -v $(2))" $(3) && \
        cmake --build $(1) --parallel $(JOBS) --target $(4)
# $(call build_for_conda,DIRECTORY,PACKAGES)
build_for_conda = bin=$$(scripts/conda-package.sh $(2)) && \
                  $(call build,$(1),$$bin/pg_config,-DPG_TRICKLE_WERROR=ON,pg_trickle)
SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
FUZZING = -DPG_TRICKLE_TESTS=ON -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS='$(SANITIZERS) -fsanitize=fuzzer-no-link'
STRICT = -DPG_TRICKLE_TESTS=ON -DPG_TRICKLE_WERROR=ON

.PHONY: all install installcheck package dist clean build-packages test-packages test-programs demo lint \
        test test-versions test-random test-update test-upgrade test-manual test-integration test-sanitizers \
        test-partman test-extensions test-citus test-timescale fuzz ci-packages bench-packages bench bench-released gate \
        test-assertions test-oldest module-assertions modules-for-ci
.NOTPARALLEL:

all:
	$(call build,$(BUILD),$(PG_CONFIG),,pg_trickle)

install: all
	cmake --install $(BUILD)

installcheck: test-programs
	PG_TRICKLE_INSTALLED_UNDER=$(DESTDIR) $(WITH_CLUSTER) $(BUILD)/server_tests $(TEST_FLAGS)

package: build-packages all
	@scripts/install-packages.sh dpkg-dev file
	cmake --build $(BUILD) --target package

dist: all
	cmake --build $(BUILD) --target dist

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
	PYTHONPATH=bench $(PYTHON) -m unittest discover --quiet -s test/unit -p "*_test.py"
	$(call server_tests,$(BUILD))

# The tests are only clients, so one build of them serves every version.
test-versions: $(addprefix test-,$(VERSIONS))

test-1%: test-programs module-1%
	$(call server_tests,build-1$*)

test-random: build-packages all
	@scripts/install-packages.sh python3-psycopg2
	$(WITH_CLUSTER) test/random/run.py --seed 1 --seconds 40
	$(WITH_CLUSTER) test/random/immediate.py --seed 1 --seconds 30
	$(WITH_CLUSTER) test/random/lifecycle.py --seed 1 --seconds 30
	$(WITH_CLUSTER) test/random/series.py --seed 1 --seconds 15
	$(WITH_CLUSTER) test/random/rewrite.py --seed 1 --pairs 8000

test-oldest: test-$(OLDEST)

test-assertions: test-programs module-assertions
	$(call server_tests,build-assertions)

module-assertions: build-packages
	@scripts/install-packages.sh $(SERVER_BUILD_PACKAGES)
	bin=$$(scripts/asserting-server.sh $(SERVER_MAJOR)) && \
	$(call build,build-assertions,$$bin/pg_config,-DPG_TRICKLE_WERROR=ON,pg_trickle)

test-update: build-packages all $(addprefix release-,$(RELEASES))
	for release in $(RELEASES); do \
	  scripts/with-cluster.sh build-release-$$release test/integration/update.sh $(BUILD) || exit; \
	done

# Only a benchmark needs them optimised, which takes twice as long.
RELEASE_BUILD_TYPE = None
bench-released: RELEASE_BUILD_TYPE = RelWithDebInfo

release-%: build-packages
	@scripts/install-packages.sh git
	[ -d build-release-$*/source ] || { mkdir -p build-release-$* && git archive --prefix=source/ $* | tar -xC build-release-$*; }
	cmake -S build-release-$*/source -B build-release-$* -G Ninja --log-level=WARNING \
	      -DPG_CONFIG="$$(command -v $(PG_CONFIG))" -DCMAKE_BUILD_TYPE=$(RELEASE_BUILD_TYPE)
	cmake --build build-release-$* --parallel $(JOBS) --target pg_trickle

# Both servers come from conda-forge: 18.6's pg_dump cannot dump any table of a 15.20 server for an upgrade.
test-upgrade: module-$(OLDEST) module-18
	scripts/with-cluster.sh build-$(OLDEST) test/integration/upgrade.sh build-18

modules-for-ci: module-18 module-$(OLDEST) module-assertions $(addprefix release-,$(RELEASES))

# Debian has no pgvector, so test-integration checks it on this server.
module-18: CONDA_EXTENSIONS = pgvector

module-%: build-packages
	$(call build_for_conda,build-$*,postgresql=$* $(CONDA_EXTENSIONS))

test-manual: all
	$(WITH_CLUSTER) test/integration/manual.sh $(wildcard README.md docs/getting-started.md docs/immediate.md docs/rollups.md \
	  docs/frozen-rows.md docs/migrations.md docs/multi-tenant.md docs/accelerating.md)

test-partman: build-packages all
	@scripts/install-packages.sh postgresql-$(SERVER_MAJOR)-partman
	$(WITH_CLUSTER) test/integration/partman.sh

test-extensions: build-packages all
	@scripts/install-packages.sh $(EXTENSION_PACKAGES)
	$(WITH_CLUSTER) test/integration/sketches.sh
	$(WITH_CLUSTER) test/integration/repack.sh

# Neither Debian nor conda-forge has these two, so the server of PG_CONFIG must have them already.
test-citus test-timescale: build-packages all
	@scripts/install-packages.sh python3-psycopg2
	PYTHONPATH=bench $(WITH_CLUSTER) $(PYTHON) test/integration/$(@:test-%=%)_test.py

test-integration: build-packages all module-18
	@scripts/install-packages.sh $(INTEGRATION_PACKAGES)
	$(WITH_CLUSTER) test/integration/exporter.sh
	$(WITH_CLUSTER) test/integration/pgbouncer.sh
	$(WITH_CLUSTER) test/integration/postgis.sh
	$(WITH_CLUSTER) test/integration/activerecord.sh
	$(WITH_CLUSTER) test/integration/alembic.sh
	$(WITH_CLUSTER) test/integration/helpdesk.sh
	$(WITH_CLUSTER) test/integration/django.sh
	$(WITH_CLUSTER) test/integration/drizzle.sh
	$(WITH_CLUSTER) test/integration/dbt.sh
	$(WITH_CLUSTER) test/integration/pushing.sh
	scripts/with-cluster.sh build-18 test/integration/pgvector.sh

# The server is not built with the sanitizers, so their runtime has to be loaded ahead of it. The empty
# library starts that runtime before any other library does; without it the server hangs at start.
test-sanitizers: test-programs
	$(call build,build-sanitizers,$(PG_CONFIG),-DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS='$(SANITIZERS)',pg_trickle)
	$(CXX) -xc++ /dev/null -shared -fsanitize=address -Wl,-z,initfirst,--no-as-needed -o build-sanitizers/first.so
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $(CURDIR)/build-sanitizers/first.so" \
	ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0:abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1 \
	scripts/with-cluster.sh build-sanitizers $(BUILD)/server_tests $(TEST_FLAGS)

fuzz: test-packages
	@scripts/install-packages.sh clang libclang-rt-dev
	$(call build,build-fuzz,$(PG_CONFIG),$(FUZZING),fuzz_schedule fuzz_record)
	cd build-fuzz && test/fuzz_schedule -max_total_time=$(FUZZ_SECONDS) -dict=$(CURDIR)/test/fuzz/schedule.dict
	cd build-fuzz && test/fuzz_record -max_total_time=$(FUZZ_SECONDS)

ci-packages: bench-packages
	@scripts/install-packages.sh $(LINT_PACKAGES) $(SERVER_BUILD_PACKAGES) $(EXTENSION_PACKAGES) $(INTEGRATION_PACKAGES) \
	  postgresql-$(SERVER_MAJOR)-partman

bench-packages: build-packages
	@scripts/install-packages.sh python3-psycopg2 valgrind

bench: bench-packages all
	@scripts/install-packages.sh python3-matplotlib
	rm -f $(BUILD)/overhead.json
	$(WITH_CLUSTER) $(PYTHON) bench/overhead.py --results $(BUILD)/overhead.json $(BENCH_FLAGS); verdict=$$?; \
	[ ! -f $(BUILD)/overhead.json ] || $(PYTHON) bench/chart.py $(BUILD)/overhead.json $(BUILD)/overhead.svg && exit $$verdict

bench-released: bench-packages all release-$(lastword $(RELEASES))
	$(WITH_CLUSTER) $(PYTHON) bench/beside_release.py build-release-$(lastword $(RELEASES)) $(BENCH_FLAGS)

gate: bench-packages all
	$(WITH_CLUSTER) $(PYTHON) bench/overhead.py --gate --results $(BUILD)/gate.json

lint: test-packages
	@scripts/install-packages.sh $(LINT_PACKAGES)
	scripts/lint.sh "$$(command -v $(PG_CONFIG))"
