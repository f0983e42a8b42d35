#!/usr/bin/env bash
# 1,000 stream tables on 5 s schedules: are starts spread out, is the cap kept, and what does idling cost?
#
#   scripts/with-cluster.sh build bench/scheduler.sh
set -euo pipefail

sql() { psql --no-psqlrc --quiet --no-align --tuples-only --set=ON_ERROR_STOP=1 "$@"; }

cpu_nanoseconds() {
  sql --command="SELECT '/proc/' || pid || '/schedstat' FROM pg_stat_activity WHERE backend_type ~ '^pg_trickle'" |
    xargs cat | awk '{ total += $1 } END { printf "%.0f", total }'
}

echo "Creating the tables, then writing to all their sources for 20 seconds"
sql >/dev/null <<'SQL'
ALTER SYSTEM SET pg_trickle.load_shed_threshold = 0;
SELECT pg_reload_conf();
CREATE EXTENSION pg_trickle;
SELECT format('CREATE TABLE src%s(id serial PRIMARY KEY)', g) FROM generate_series(0, 9) g \gexec
SELECT format($$SELECT pgtrickle.create_stream_table('st%s', 'SELECT id FROM src%s', '5s')$$, g, g % 10)
FROM generate_series(1, 1000) g \gexec
SELECT format('INSERT INTO src%s DEFAULT VALUES; SELECT pg_sleep(0.1)', g % 10) FROM generate_series(1, 200) g \gexec
CREATE TABLE runs AS SELECT start_time, end_time FROM pgtrickle.refresh_timeline(100000)
WHERE start_time BETWEEN now() - interval '6s' AND now() - interval '1s';
SQL
read -r starts busiest concurrent < <(sql --field-separator=' ' --command="
  SELECT count(*), round(100.0 * max(in_window) / count(*), 1), max(running)
  FROM (SELECT count(*) OVER (ORDER BY start_time RANGE '250ms' PRECEDING) AS in_window,
               (SELECT count(*) FROM runs o WHERE r.start_time >= o.start_time AND r.start_time < o.end_time) AS running
        FROM runs r) measured")

echo "Idling for 80 seconds"
# Spare workers leave after 30 idle seconds, and would take their CPU time out of the sum.
sleep 50
before=$(cpu_nanoseconds)
sleep 30
idle=$(awk "BEGIN { printf \"%.2f\", ($(cpu_nanoseconds) - $before) / 30e9 * 100 }")

echo "Starts in one period:         $starts (at least 950)"
echo "Busiest 250 ms:               $busiest% of them (at most 15%)"
echo "Most refreshes at once:       $concurrent (at most 2)"
echo "CPU of one core while idle:   $idle% (under 2%)"
awk "BEGIN { exit !($starts >= 950 && $busiest <= 15 && $concurrent <= 2 && $idle >= 0 && $idle < 2) }"
