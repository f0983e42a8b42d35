#!/usr/bin/env bash
# Runs every linter on the files that git knows.
#
#   scripts/lint.sh PG_CONFIG
set -euo pipefail
cd "$(dirname "$0")/.."

pg_config=$1

on_files() {
  local -a patterns
  read -ra patterns <<<"$1"
  shift
  echo "Checking with $(basename "$1") $2"
  git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}" | xargs -0 --no-run-if-empty "$@"
}

on_files '*.cpp *.hpp' clang-format --dry-run --Werror
on_files '*.sh .ci/run' shellcheck --external-sources

ruff=$(command -v ruff || echo "$(scripts/conda-package.sh ruff)/ruff")
on_files '*.py' "$ruff" check --config=.ci/ruff.toml --quiet --no-cache
on_files '*.py :!test/ :!*/test_*.py' mypy --config-file=.ci/mypy.ini --cache-dir=build-lint/mypy

# clang-tidy spends most of its time in the libraries' headers, so it reads each target as one file.
echo "Checking with clang-tidy"
cmake -S . -B build-lint -G Ninja --log-level=WARNING -DPG_CONFIG="$pg_config" -DPG_TRICKLE_TESTS=ON \
  -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON >/dev/null
find build-lint -name 'unity_*.cxx' -print0 | xargs -0 -n 1 -P "$(nproc)" clang-tidy -p build-lint --quiet
