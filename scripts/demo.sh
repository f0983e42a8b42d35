#!/usr/bin/env bash
# Stream tables following pgbench. Run by `make demo`, on a throwaway cluster.
set -euo pipefail

seconds=10
declare -A queries=(
  [active_accounts]='SELECT aid, abalance FROM pgbench_accounts WHERE abalance <> 0'
  [branch_totals]='SELECT bid, sum(abalance) AS total FROM pgbench_accounts GROUP BY bid'
  [teller_branches]='SELECT tid, tbalance, bbalance FROM pgbench_tellers JOIN pgbench_branches USING (bid)'
  [history_totals]='SELECT bid, count(*) AS transfers, sum(delta) AS total FROM pgbench_history GROUP BY bid'
  [imbalance]='SELECT a.total - coalesce(h.total, 0) AS amount
               FROM (SELECT sum(total) AS total FROM branch_totals) a,
                    (SELECT sum(total) AS total FROM history_totals) h'
)
tables=(active_accounts branch_totals teller_branches history_totals imbalance)

sql() { psql --no-psqlrc --quiet --set=ON_ERROR_STOP=1 "$@"; }

echo "Loading pgbench's tables, with 200,000 accounts."
pgbench --initialize --scale=2 --quiet 2>/dev/null
sql --command='CREATE EXTENSION pg_trickle'

printf '\nCreating stream tables that refresh every second:\n'
for table in "${tables[@]}"; do
  printf '  %-16s %s\n' "$table" "$(tr -s ' \n' ' ' <<<"${queries[$table]}")"
  sql --output=/dev/null --set=name="$table" --set=query="${queries[$table]}" <<'SQL'
SET client_min_messages = warning;
SELECT pgtrickle.create_stream_table(:'name', :'query', '1s', 'DIFFERENTIAL');
SQL
done

printf '\nRunning pgbench for %s seconds. Nobody calls refresh, and the books always balance.\n\n' "$seconds"
pgbench --no-vacuum --client=4 --rate=500 --time="$seconds" >/dev/null &
workload=$!
row_format='%8s %20s %20s %17s %11s\n'
# shellcheck disable=SC2059
for ((second = 1; second <= seconds; ++second)); do
  ((second > 1)) || printf "$row_format" second 'transfers committed' 'in history_totals' active_accounts imbalance
  sleep 1
  IFS='|' read -ra fields < <(sql --no-align --tuples-only --command="
    SELECT (SELECT count(*) FROM pgbench_history), (SELECT coalesce(sum(transfers), 0) FROM history_totals),
           (SELECT count(*) FROM active_accounts), (SELECT amount FROM imbalance)")
  printf "$row_format" "$second" "${fields[@]}"
done
wait "$workload"

printf '\nHow they were refreshed:\n\n'
sql --command="
  SELECT stream_table, action, count(*) AS refreshes, round(avg(duration_ms)::numeric, 1) AS average_ms
  FROM pgtrickle.refresh_timeline(1000) GROUP BY 1, 2 ORDER BY 1, 2"

echo 'Comparing each table with its query:'
for table in "${tables[@]}"; do
  difference=$(sql --no-align --tuples-only --command="
    SELECT missing_rows + extra_rows FROM pgtrickle.verify_stream_table('$table')")
  if ((difference != 0)); then
    echo "  $table differs by $difference rows" >&2
    exit 1
  fi
  printf '  %-16s equal\n' "$table"
done
