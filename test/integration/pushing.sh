#!/usr/bin/env bash
# The manual's recipes for pushing changes.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

sql 'ALTER SYSTEM SET wal_level = logical'
pg_ctl restart --silent --log="$PGDATA/server.log"
/usr/bin/python3 "$(dirname "$0")/pushing.py" --quiet
