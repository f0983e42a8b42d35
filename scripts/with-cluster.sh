#!/usr/bin/env bash
# Runs a command against a throwaway cluster that has the built extension preloaded.
#
#   scripts/with-cluster.sh BUILD_DIR COMMAND [ARGUMENT...]
#
# The command gets PGHOST, PGPORT, PGUSER, PGDATABASE and PGDATA, and the server's programs first on PATH.
# The log is $PGDATA/server.log. PGHOST is also a scratch directory: every cluster made directly inside it
# (see init-cluster.sh) is stopped and removed at the end.
set -euo pipefail

if (($# < 2)); then
  echo "usage: $0 BUILD_DIR COMMAND [ARGUMENT...]" >&2
  exit 2
fi
scripts=$(dirname "$(realpath "$0")")
build=$1
shift

# Not under TMPDIR, which may be too long for a socket or unreadable to the server's user.
scratch=$(mktemp -d /tmp/pg_trickle.XXXXXX)

clean_up() {
  local pid_file
  for pid_file in "$scratch"/*/postmaster.pid; do
    [[ ! -f $pid_file ]] || pg_ctl stop --silent --mode=immediate --pgdata="${pid_file%/*}" || true
  done
  rm -rf "$scratch"
}
trap clean_up EXIT

((EUID != 0)) || chown nobody "$scratch"
"$scripts/stage-server.sh" "$build" "$scratch/server"

unset PGHOSTADDR PGSERVICE PGOPTIONS PGTZ PGDATESTYLE
export PATH="$scratch/server/bin:$PATH"
export PGHOST=$scratch PGPORT=5432 PGUSER=postgres PGDATABASE=postgres PGDATA=$scratch/main

"$scripts/init-cluster.sh" "$PGDATA" "$PGPORT"
if ! pg_ctl start --silent --log="$PGDATA/server.log"; then
  cat "$PGDATA/server.log" >&2
  exit 1
fi
"$@"
