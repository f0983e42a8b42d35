# shellcheck shell=bash
# Shared by the checks in this directory, each of which runs under scripts/with-cluster.sh.
set -euo pipefail

sql() { psql --no-psqlrc --quiet --no-align --tuples-only --set=ON_ERROR_STOP=1 --command="$1"; }

# Polls until a command prints EXPECTED.
expect() {
  local expected=$1 deadline=$((SECONDS + 30)) actual
  shift
  until actual=$("$@" 2>&1) && [[ $actual == "$expected" ]]; do
    if ((SECONDS > deadline)); then
      printf 'expected: %s\n but got: %s\n    from: %s\n' "$expected" "$actual" "$*" >&2
      exit 1
    fi
    sleep 0.1
  done
}

create() { sql "SELECT pgtrickle.create_stream_table('$1', \$query\$$2\$query\$, '${3:-manual}', 'DIFFERENTIAL')" >/dev/null; }

# A refresh of NAME applies a delta, and leaves it equal to QUERY.
expect_delta() {
  sql "SELECT pgtrickle.refresh_stream_table('$1')" >/dev/null
  expect DIFFERENTIAL sql "SELECT action FROM pgtrickle.get_refresh_history('$1', 1)"
  expect "$(sql "SELECT q::text FROM ($2) q ORDER BY 1")" sql "SELECT s::text FROM $1 s ORDER BY 1"
}

# Runs a server program until the check ends.
serve() {
  "$@" >>"$PGHOST/served.log" 2>&1 &
  served+=("$!")
  trap '(($? == 0)) || tail "$PGHOST/served.log" >&2; kill "${served[@]}"' EXIT
}

# Prints the examples in LANGUAGE of a Markdown PAGE, or only the Nth.
examples() {
  awk -v fence="\`\`\`$1" -v wanted="${3:-0}" \
    '/^```/ { inside = $0 == fence && (++seen == wanted || !wanted); next } inside' "$2"
}
