#!/usr/bin/env bash
# The dbt package, in the real dbt-postgres and as a role that is no superuser. Arguments go to pytest.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

here=$(realpath "$(dirname "$0")")
environment=$("$here/../../scripts/tools-directory.sh")/dbt
[[ -d $environment ]] || /usr/bin/python3 -m venv "$environment"
"$environment/bin/pip" install --quiet --disable-pip-version-check --requirement "$here/dbt/requirements.txt"

sql 'CREATE EXTENSION pg_trickle; CREATE ROLE analyst LOGIN; GRANT CREATE ON DATABASE postgres TO analyst;
     CREATE ROLE reader_1; CREATE ROLE reader_2; CREATE ROLE reader_3'
export DBT_TEST_USER_1=reader_1 DBT_TEST_USER_2=reader_2 DBT_TEST_USER_3=reader_3 DBT_SEND_ANONYMOUS_USAGE_STATS=false
# dbt writes its logs under pytest's root.
"$environment/bin/pytest" --quiet --disable-warnings -p no:cacheprovider --rootdir="$PGHOST" --basetemp="$PGHOST/pytest" \
  "$here/dbt" "$@"
