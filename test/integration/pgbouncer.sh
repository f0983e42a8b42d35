#!/usr/bin/env bash
# Stream tables through PgBouncer in transaction mode, where no session state survives a transaction.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

cat >"$PGHOST/pgbouncer.ini" <<SETTINGS
[databases]
postgres = host=$PGHOST port=$PGPORT user=postgres
[pgbouncer]
unix_socket_dir = $PGHOST
listen_port = 6432
auth_type = any
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
SETTINGS
as_user=()
((EUID != 0)) || as_user=(--user=nobody)
PATH=$PATH:/usr/sbin serve pgbouncer "${as_user[@]}" "$PGHOST/pgbouncer.ini"
export PGPORT=6432
expect 1 sql 'SELECT 1'

balances='SELECT bid, sum(abalance) FROM pgbench_accounts GROUP BY bid'
transfers='SELECT count(*), sum(delta) FROM pgbench_history'
sql 'CREATE EXTENSION pg_trickle'
pgbench --initialize --quiet 2>/dev/null
create balances "$balances"
create transfers "$transfers" 100ms

# Eight clients share three backends, and a tenth of their transactions are refreshes.
echo "SELECT pgtrickle.refresh_stream_table('balances')" |
  pgbench --no-vacuum --client=8 --transactions=200 --builtin=tpcb-like@9 --file=-@1 >/dev/null
sql 'UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = 1'
expect_delta balances "$balances"
expect "$(sql "$transfers")" sql 'TABLE transfers'
echo "PgBouncer in transaction mode: tables follow"
