#!/usr/bin/env bash
# Runs the SQL examples of each Markdown file given, in order, in a new database.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

: "${1:?usage: manual.sh FILE...}"
for page in "$@"; do
  examples=$(examples sql "$page")
  : "${examples:?$page has no SQL examples}"
  createdb examples
  psql --no-psqlrc --quiet --set=ON_ERROR_STOP=1 --output=/dev/null examples <<<"$examples"
  dropdb --force examples
  echo "$page: the examples run"
done
