#!/usr/bin/env bash
# The help desk's questions, as views and as Django and ActiveRecord send them, read by a tenant under its policies.
# They get the same answers from stream tables, with no change to the application.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

here=$(realpath "$(dirname "$0")")
sql 'CREATE EXTENSION pg_trickle; CREATE ROLE desk LOGIN; CREATE ROLE tenant LOGIN; GRANT CREATE ON SCHEMA public TO desk'
export PGUSER=desk
(cd "$here/../../bench/helpdesk" &&
  psql --no-psqlrc --quiet --set=ON_ERROR_STOP=1 --set=scale=1 --file=schema.sql --file=views.sql)
sql 'GRANT SELECT ON ALL TABLES IN SCHEMA public TO tenant; ANALYZE agent, issue, message, bookmark, meter'

# Each application prints a line for each query that it sends, and the rows that it gets.
views() {
  for view in q1 q2 q3 q4 q5; do
    echo "sent: TABLE $view"
    if [[ $view == q3 ]]; then sql 'TABLE q3'; else sql "SELECT md5(q::text) FROM $view q ORDER BY 1"; fi
  done
}
django() { /usr/bin/python3 "$here/helpdesk_django.py" "$@"; }
activerecord() { ruby "$here/helpdesk_activerecord.rb" "$@"; }

# as_tenant COMPANY SETTING APPLICATION
as_tenant() {
  local company agent
  company=$(sql "SELECT uuid_of($1, 'company')")
  agent=$(sql "SELECT uuid_of($1 * 50 + 3, 'agent')")
  PGUSER=tenant PGOPTIONS="-c desk.company=$company -c pg_trickle.rewrite=$2" "$3" "$agent" t17
}

rewrites() { sql 'SELECT coalesce(sum(rewrites), 0) FROM pgtrickle.pg_stat_stream_tables'; }

expect_same_answers() {
  local original before
  original=$(as_tenant "$1" off "$2")
  before=$(rewrites)
  diff <(echo "$original") <(as_tenant "$1" "$3" "$2")
  expect $((before + $(grep -c '^sent: ' <<<"$original"))) rewrites
}

for application in views django activerecord; do
  # Django sends its values as literals. Those that vary are given as $1.
  # shellcheck disable=SC2016
  as_tenant 0 off $application | sed -n -E "s/'[-0-9a-f]{36}'|'t17'/\$1/; s/^sent: //p" | while read -r query; do
    PGOPTIONS='-c client_min_messages=warning' sql "SELECT pgtrickle.accelerate(\$query\$$query\$query\$)" >/dev/null
  done
  expect_same_answers 0 $application on
  sql 'SELECT transact(10000) FROM generate_series(1, 50)' >/dev/null
  expect_same_answers 0 $application on
  # For a small tenant the original query may be the cheaper.
  expect_same_answers 7 $application always
  echo "$application: a tenant's queries are answered from stream tables"
done
