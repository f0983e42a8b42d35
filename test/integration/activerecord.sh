#!/usr/bin/env bash
# ActiveRecord's migrations, fixtures and both kinds of schema dump.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

rails() { ruby "$(dirname "$0")/activerecord.rb" "$@"; }
largest='SELECT max(total) FROM (SELECT sum(cents) AS total FROM orders GROUP BY buyer) totals'

expect_following() {
  sql "SELECT pgtrickle.refresh_stream_table('largest')" >/dev/null
  sql "INSERT INTO orders (buyer, cents) VALUES ('somebody with a long name', 5000000000)"
  expect_delta largest "$largest"
  expect '' sql "SELECT detail FROM pgtrickle.health_check() WHERE check_name = 'error_tables' AND severity <> 'OK'"
}

rails migrate
expect numeric sql 'SELECT pg_typeof(max) FROM largest'
expect_following
rails dump "$PGHOST/schema.rb"
pg_dump --schema-only --no-privileges --no-owner --file="$PGHOST/structure.sql"

createdb from_schema
export PGDATABASE=from_schema
rails load "$PGHOST/schema.rb"
expect ERROR sql "SELECT severity FROM pgtrickle.health_check() WHERE check_name = 'error_tables'"
rails define
rails fixtures
expect_following

createdb from_structure
export PGDATABASE=from_structure
psql --no-psqlrc --quiet --set=ON_ERROR_STOP=1 --file="$PGHOST/structure.sql" >/dev/null
rails fixtures
expect_following
echo "ActiveRecord: migrations, fixtures, schema.rb and structure.sql work"
