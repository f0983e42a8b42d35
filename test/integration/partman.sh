#!/usr/bin/env bash
# A minute, hour and day chain through 30 days of pg_partman's premaking and retention, under writes.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

days=30
clock=$PGHOST/clock

set_clock() { truncate --size="$1" "$clock"; }

rollup() {
  sql "SET client_min_messages = warning;
       SELECT pgtrickle.create_stream_table('$1', \$\$$2\$\$, '100ms', frozen_where => \$\$$3\$\$)" >/dev/null
}

# Gathered as it goes, since a table's history is short.
keep_history() {
  sql "INSERT INTO history SELECT refresh_id, stream_table, action, status, refresh_reason, error_message
       FROM pgtrickle.refresh_timeline(1000) ON CONFLICT DO NOTHING"
}

set_clock 0
pg_ctl stop --silent
c++ -shared -fPIC -o "$clock.so" "$(dirname "$0")/shifted_clock.cpp"
# A refresh that is running when the clock jumps would seem to have taken hours.
LD_PRELOAD=$clock.so SHIFTED_CLOCK=$clock pg_ctl start --silent --log="$PGDATA/server.log" \
  --options='-c TimeZone=UTC -c pg_trickle.scheduled_statement_timeout_ms=2000000000'

sql "CREATE EXTENSION pg_trickle; CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman;
     CREATE TABLE events(at timestamptz NOT NULL, device int, n int) PARTITION BY RANGE (at);
     CREATE TABLE ever_written(LIKE events);
     CREATE TABLE history(id bigint PRIMARY KEY, name text, action text, status text, reason text, error text)"
# The third and fourth parameters changed places in pg_partman 5.
sql "SELECT partman.create_parent('public.events', 'at', p_interval => '1 day', p_premake => 2,
       p_type => (SELECT CASE WHEN extversion < '5' THEN 'native' ELSE 'range' END
                  FROM pg_extension WHERE extname = 'pg_partman'));
     UPDATE partman.part_config SET retention = '3 days', retention_keep_table = false" >/dev/null
rollup by_minute "SELECT date_trunc('minute', at) AS minute, device, count(*) AS events, sum(n) AS n, max(n) AS most
                  FROM events GROUP BY 1, 2" "minute < now() - interval '2 days'"
rollup by_hour "SELECT date_trunc('hour', minute) AS hour, sum(events) AS events, sum(n) AS n, max(most) AS most
                FROM by_minute GROUP BY 1" "hour < now() - interval '3 days'"
rollup by_day "SELECT hour::date AS day, sum(events) AS events, sum(n) AS n, max(most) AS most
               FROM by_hour GROUP BY 1" "day < current_date - 5"

cat >"$PGHOST/write.sql" <<'SQL'
WITH written AS (
  INSERT INTO events SELECT now() - random() * interval '12 hours', i, random() * 1000 FROM generate_series(1, 3) i
  RETURNING *)
INSERT INTO ever_written TABLE written;
SQL
serve pgbench --no-vacuum --client=2 --rate=100 --time=3600 --file="$PGHOST/write.sql"

for ((hours = 12; hours <= days * 24; hours += 12)); do
  set_clock "$hours"
  sql 'SELECT partman.run_maintenance()' >/dev/null
  # The scheduler has brought something of this half of the day all the way down.
  expect t sql "SELECT max(hour) > now() - interval '6 hours' FROM by_hour"
  keep_history
done

kill -0 "${served[0]}"
trap - EXIT
kill "${served[0]}"
expect 0 sql "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'"

expect "$(sql 'SELECT at::date, count(*), sum(n), max(n) FROM ever_written GROUP BY 1 ORDER BY 1')" \
  sql 'TABLE by_day ORDER BY 1'
keep_history
expect t sql "SELECT (SELECT count(*) FROM by_day) > $days AND (SELECT count(DISTINCT at::date) FROM events) <= 5"
expect '' sql "SELECT * FROM history WHERE status = 'FAILED'
               OR status = 'COMPLETED' AND action NOT IN ('DIFFERENTIAL', 'NO_DATA') AND reason <> 'initial fill'"
echo "pg_partman: $(sql 'SELECT count(*) FROM ever_written') events in $days days," \
  "$(sql 'SELECT count(*) FROM history') refreshes and no rebuild"
