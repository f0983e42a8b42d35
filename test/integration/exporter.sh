#!/usr/bin/env bash
# The shipped queries in the real exporter, as a pg_monitor role, the alert rules in promtool, and the
# dashboard's queries in Prometheus.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

monitoring=$(dirname "$0")/../../monitoring
address=127.0.0.1:${PG_TRICKLE_EXPORTER_PORT:-19187}

scrape() { curl --silent --fail --noproxy '*' "http://$address/metrics" | grep '^pg_trickle_'; }
metric() { scrape | awk -v pattern="^$1" '$1 ~ pattern { print $2 }'; }

promtool check rules "$monitoring/alerts.yml" >/dev/null
promtool test rules "$(dirname "$0")/alerts_test.yml" >/dev/null

sql "CREATE EXTENSION pg_trickle; CREATE ROLE exporter LOGIN IN ROLE pg_monitor; CREATE TABLE t(n int)"
create good 'SELECT sum(n) FROM t' 200ms
create bad 'SELECT 1 / n AS inverse FROM t' 200ms
DATA_SOURCE_NAME="host=$PGHOST port=$PGPORT user=exporter dbname=postgres sslmode=disable" \
  serve prometheus-postgres-exporter --web.listen-address="$address" --extend.query-path="$monitoring/queries.yml"
expect 0.2 metric 'pg_trickle_table_target_lag_seconds.*public.good'

sql 'INSERT INTO t VALUES (0)'
expect 1 metric 'pg_trickle_table_differential_refreshes_total.*public.good'
expect 1 metric 'pg_trickle_table_in_error.*public.bad'
expect 0 metric 'pg_trickle_table_in_error.*public.good'
expect 0 metric 'pg_trickle_table_ignored_changes_total.*public.good'
for counter in cpu_seconds wal_bytes rows_read; do
  metric "pg_trickle_table_${counter}_total.*public.good" | awk '$1 > 0 { billed = 1 } END { exit !billed }'
done
sql "SELECT pgtrickle.alter_stream_table('good', refresh_mode => 'IMMEDIATE')" >/dev/null
sql 'BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE good; COMMIT' >/dev/null
expect 1 metric 'pg_trickle_table_reads_by_query_total.*public.good'
expect 2 metric 'pg_trickle_health_severity.*error_tables'

metrics=$(scrape)
grep --only-matching 'pg_trickle_[a-z_]*' "$monitoring/alerts.yml" | while read -r name; do
  grep --quiet "^$name{" <<<"$metrics" || { echo "the alerts use $name, which is not exported" >&2 && exit 1; }
done

prometheus=127.0.0.1:${PG_TRICKLE_PROMETHEUS_PORT:-19090}
cat >"$PGHOST/prometheus.yml" <<SETTINGS
scrape_configs: [{job_name: postgres, scrape_interval: 1s, static_configs: [{targets: ["$address"]}]}]
SETTINGS
serve prometheus --config.file="$PGHOST/prometheus.yml" --storage.tsdb.path="$PGHOST/series" --web.listen-address="$prometheus"

has_series() {
  curl --silent --fail --noproxy '*' "http://$prometheus/api/v1/query" --data-urlencode "query=$1" | jq '.data.result | length > 0'
}
# As Grafana sends them with every database and table chosen. A variable asks for the series that have its label.
queries=$(jq --raw-output '.panels[].targets[]?.expr,
    (.templating.list[].query | capture("label_values[(](?<series>.*), (?<label>.*)[)]") | "count by (\(.label)) (\(.series)) unless on (\(.label)) vector(0)")
  | gsub("[$](database|table)"; ".*") | gsub("[$]__rate_interval"; "1m")' "$monitoring/dashboard.json")
while read -r query; do expect true has_series "$query"; done <<<"$queries"
echo "Exporter, alert rules and the dashboard's $(wc -l <<<"$queries") queries: metrics follow"
