#!/usr/bin/env bash
# pg_upgrade to another major version: refreshing resumes with no manual step, and loses nothing.
#
#   scripts/with-cluster.sh OLD_BUILD_DIR test/upgrade.sh NEW_BUILD_DIR
set -euo pipefail

scripts=$(dirname "$0")/../scripts
new_server=$PGHOST/new_server
new_data=$PGHOST/upgraded

sql() { psql --no-psqlrc --quiet --no-align --tuples-only --set=ON_ERROR_STOP=1 --command="$1"; }

expect() {
  local deadline=$((SECONDS + 30))
  until [[ $(sql "$1") == "$2" ]]; do
    if ((SECONDS > deadline)); then
      echo "expected $2 but got $(sql "$1") from: $1" >&2
      exit 1
    fi
    sleep 0.1
  done
}

sql "CREATE EXTENSION pg_trickle; CREATE TABLE t(g int, n int); INSERT INTO t VALUES (1, 1), (2, 2)"
sql "SELECT pgtrickle.create_stream_table('sums', 'SELECT g, sum(n) FROM t GROUP BY g', '100ms', 'DIFFERENTIAL'),
            pgtrickle.create_stream_table('largest', 'SELECT max(sum) FROM sums', '100ms', 'DIFFERENTIAL'),
            pgtrickle.create_stream_table('by_hand', 'SELECT sum(n) FROM t', 'manual', 'DIFFERENTIAL')" >/dev/null
sql "INSERT INTO t VALUES (1, 10)"
pg_ctl stop --silent

"$scripts/stage-server.sh" "$1" "$new_server"
PATH=$new_server/bin:$PATH
"$scripts/init-cluster.sh" "$new_data" "$PGPORT"
if ! report=$(pg_upgrade --no-sync --old-bindir="$PGHOST/server/programs" --new-bindir="$new_server/programs" \
  --old-datadir="$PGDATA" --new-datadir="$new_data"); then
  echo "$report" >&2
  tail "$new_data"/pg_upgrade_output.d/*/log/*.log >&2
  exit 1
fi
pg_ctl start --silent --pgdata="$new_data" --log="$new_data/server.log"

sql "INSERT INTO t VALUES (1, 100)"
expect "TABLE largest" 111
expect "SELECT pgtrickle.refresh_stream_table('by_hand'); TABLE by_hand" $'\n113'
expect "INSERT INTO t VALUES (2, 1); SELECT pgtrickle.refresh_stream_table('by_hand');
        SELECT action FROM pgtrickle.get_refresh_history('by_hand', 1)" $'\nDIFFERENTIAL'
expect "SELECT v.* FROM unnest('{sums,largest,by_hand}'::text[]) name, pgtrickle.verify_stream_table(name) v" \
  $'0|0\n0|0\n0|0'
echo "pg_upgrade to $(sql 'SHOW server_version'): stream tables resumed"
