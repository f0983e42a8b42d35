#!/usr/bin/env bash
# Alembic's migrations and autogenerate, and test databases made from the models and from a dump.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

# The system's Python is the one that has Debian's packages.
application() { /usr/bin/python3 "$(dirname "$0")/alembic_application.py" "$@"; }

expect_following() {
  sql "SELECT pgtrickle.refresh_stream_table('largest')" >/dev/null
  sql "INSERT INTO orders (buyer, cents) VALUES ('somebody with a long name', 5000000000)"
  expect_delta largest 'SELECT max(total) FROM (SELECT sum(cents) AS total FROM orders GROUP BY buyer) totals'
}

application migrate
expect numeric sql 'SELECT pg_typeof(max) FROM largest'
expect_following
expect '[]' application autogenerate

createdb from_models
PGDATABASE=from_models application create_all
PGDATABASE=from_models expect_following

createdb from_dump
pg_dump --schema-only | psql --no-psqlrc --quiet --set=ON_ERROR_STOP=1 from_dump >/dev/null
PGDATABASE=from_dump expect_following
PGDATABASE=from_dump expect '[]' application autogenerate
echo "Alembic: migrations, autogenerate and test databases work"
