#!/usr/bin/env bash
# Makes a stopped, disposable cluster that listens only on a socket in its parent directory.
#
#   scripts/init-cluster.sh DATA_DIR PORT      (from a command run by with-cluster.sh)
set -euo pipefail

data=$1
port=$2

initdb --pgdata="$data" --username=postgres --auth=trust --encoding=UTF8 --locale=C --data-checksums \
  --no-sync >/dev/null
cat >>"$data/postgresql.conf" <<SETTINGS
shared_preload_libraries = 'pg_trickle'
listen_addresses = ''
unix_socket_directories = '$(dirname "$data")'
port = $port
timezone = 'UTC'
fsync = off
max_prepared_transactions = 10
SETTINGS
