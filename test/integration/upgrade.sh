#!/usr/bin/env bash
# pg_upgrade to another major version: refreshing resumes with no manual step, and loses nothing.
#
#   scripts/with-cluster.sh OLD_BUILD_DIR test/integration/upgrade.sh NEW_BUILD_DIR
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

scripts=$(dirname "$0")/../../scripts
new_server=$PGHOST/new_server
new_data=$PGHOST/upgraded

sql "CREATE EXTENSION pg_trickle; CREATE TABLE t(g int, n int); INSERT INTO t VALUES (1, 1), (2, 2)"
create sums 'SELECT g, sum(n) FROM t GROUP BY g' 100ms
create largest 'SELECT max(sum) FROM sums' 100ms
create by_hand 'SELECT sum(n) FROM t'
# Its stage has an index of our operator class.
sql "CREATE TABLE word(w text); CREATE TABLE banned(w text); INSERT INTO word VALUES ('a'), ('b')"
create allowed 'SELECT count(*) FROM word WHERE NOT EXISTS (SELECT FROM banned WHERE banned.w = word.w)' 100ms
sql "SELECT pgtrickle.create_stream_table('kept', 'SELECT g, sum(n) FROM t GROUP BY g', 'manual', frozen_where => 'g > 1');
     DELETE FROM kept WHERE g = 2; INSERT INTO kept VALUES (3, 30)" >/dev/null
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
expect 111 sql "TABLE largest"
sql "INSERT INTO banned VALUES ('a')"
expect 1 sql "TABLE allowed"
sql "SELECT pgtrickle.refresh_stream_table('by_hand')" >/dev/null
expect 113 sql "TABLE by_hand"
sql "SELECT pgtrickle.refresh_stream_table('kept')" >/dev/null
expect $'1|111\n3|30' sql "TABLE kept ORDER BY 1"
sql "INSERT INTO t VALUES (2, 1)"
expect_delta by_hand 'SELECT sum(n) FROM t'
echo "pg_upgrade to $(sql 'SHOW server_version'): stream tables resumed"
