#!/usr/bin/env bash
# Rollups of hll and tdigest sketches, with those extensions as they are packaged.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"
export PGTZ=UTC PGOPTIONS='-c client_min_messages=warning'

hourly="SELECT date_trunc('hour', at) AS hour, site, count(*) AS events,
               hll_add_agg(hll_hash_integer(visitor)) AS visitors,
               hll_add_agg(hll_hash_integer(visitor), 12, 5) FILTER (WHERE ms > 900) AS waiting,
               tdigest(ms, 100) AS latency
        FROM event GROUP BY 1, 2"
rollup() {
  echo "SELECT date_trunc('$1', $2) AS $1, site, sum(events) AS events, hll_union_agg(visitors) AS visitors,
               hll_union_agg(waiting) AS waiting, tdigest(latency) AS latency
        FROM $3 GROUP BY 1, 2"
}

sql "CREATE EXTENSION pg_trickle; CREATE EXTENSION hll; CREATE EXTENSION tdigest VERSION '1.2.0';
     CREATE TABLE event(at timestamptz NOT NULL, site int NOT NULL, visitor int, ms float8);
     INSERT INTO event SELECT timestamptz '2024-01-01' + i * interval '1 minute', i % 3, i * 7 % 5003, i * 13 % 1000
     FROM generate_series(0, 60 * 24 * 60 - 1) i; ANALYZE event"
create hourly "$hourly"
create daily "$(rollup day hour hourly)"
create monthly "$(rollup month day daily)"
sql "SELECT pgtrickle.create_stream_table('current', \$\$
       SELECT site, hll_cardinality(hll_add_agg(hll_hash_integer(visitor))) AS visitors,
              tdigest_percentile(ms, 100, ARRAY[0.5, 0.9]) AS ms FROM event GROUP BY 1 \$\$, 'manual', 'IMMEDIATE')" >/dev/null

# An hll is the same in any order. A t-digest has the same count, and nearly the same percentiles.
expect_months() {
  expect 't|t|t|t|t|t' sql "
    SELECT count(*) = count(m.site) AND count(*) = count(q.site), bool_and(m.events = q.events),
           bool_and(m.visitors = q.visitors), bool_and(m.waiting IS NOT DISTINCT FROM q.waiting),
           bool_and(tdigest_count(m.latency) = q.events),
           bool_and(abs((SELECT tdigest_percentile(l, 0.9) FROM (VALUES (m.latency)) v(l)) - q.slow) < 10)
    FROM monthly m FULL JOIN (
      SELECT date_trunc('month', at) AS month, site, count(*) AS events, hll_add_agg(hll_hash_integer(visitor)) AS visitors,
             hll_add_agg(hll_hash_integer(visitor), 12, 5) FILTER (WHERE ms > 900) AS waiting,
             percentile_cont(0.9) WITHIN GROUP (ORDER BY ms) AS slow
      FROM event GROUP BY 1, 2) q USING (month, site)"
  for table in hourly daily monthly; do
    expect DIFFERENTIAL sql "SELECT action FROM pgtrickle.get_refresh_history('$table', 1)"
  done
}
refresh() { sql "SELECT pgtrickle.refresh_stream_table('$1')" >/dev/null; }
rows_read() { sql 'SELECT sum(rows_read) FROM pgtrickle.pg_stat_stream_tables'; }

# The month with the most days.
sql "INSERT INTO event VALUES ('2024-01-20 10:30', 1, 900001, 950)"
before=$(rows_read)
refresh monthly
read_for_one=$(($(rows_read) - before))
expect_months
echo "sketches: one new event read $read_for_one rows through hour, day and month"
((read_for_one < 100))

expect 'Changes Folded: 1' bash -c "psql -XAtc 'EXPLAIN ANALYZE TABLE current' | grep -o 'Changes Folded.*'"
expect t sql "SELECT bool_and(visitors = expected AND abs(ms[1] - 500) < 10) FROM current JOIN (
                SELECT site, hll_cardinality(hll_add_agg(hll_hash_integer(visitor))) AS expected FROM event GROUP BY 1) q USING (site)"

visitors='SELECT hll_cardinality(hll_add_agg(hll_hash_integer(visitor))) FROM event WHERE site ='
sql "SELECT pgtrickle.accelerate('$visitors \$1', 'visitors'); INSERT INTO event VALUES ('2024-01-21', 2, 900003, 1)" >/dev/null
for site in 2 404; do
  expect t sql "SELECT bool_or(used) FROM pgtrickle.explain_rewrite('$visitors $site')"
  expect "$(sql "SET pg_trickle.rewrite = off; $visitors $site")" sql "$visitors $site"
done

sql "DELETE FROM event WHERE visitor = 900001 OR at::date = '2024-01-05'; UPDATE event SET ms = 1 WHERE visitor = 7;
     INSERT INTO event VALUES ('2024-03-01', 9, 1, 1), ('2024-01-01', 1, NULL, 5)"
refresh monthly
expect_months

expect 1 bash -c "PGOPTIONS= psql -Xc \"SELECT pgtrickle.verify_stream_table('hourly')\" 2>&1 | grep -c 't-digest'"

sql 'ALTER EXTENSION tdigest UPDATE'
refresh monthly
expect REINITIALIZE sql "SELECT action FROM pgtrickle.get_refresh_history('hourly', 1)"
sql "INSERT INTO event VALUES ('2024-01-02', 1, 900002, 5)"
refresh monthly
expect_months
echo "sketches: hll and tdigest follow"
