#!/usr/bin/env bash
# pg_repack on stream tables and on their sources, each with changes pending.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"
export PGOPTIONS='-c client_min_messages=warning'

declare -A queries=([sums]='SELECT g, sum(v) FROM item GROUP BY g' [current]='SELECT id, v FROM item'
  [notes]='SELECT id, v, note FROM part' [total]='SELECT sum(sum) FROM sums')
sql "CREATE EXTENSION pg_trickle; CREATE EXTENSION pg_repack;
     CREATE TABLE item(id int PRIMARY KEY, g int NOT NULL, v int);
     INSERT INTO item SELECT i, i % 50, i FROM generate_series(1, 2000) i;
     CREATE TABLE part(id int PRIMARY KEY, v int, note text) PARTITION BY RANGE (id);
     ALTER TABLE part ALTER note SET STORAGE EXTERNAL;
     CREATE TABLE part_1 PARTITION OF part FOR VALUES FROM (0) TO (10);
     CREATE TABLE part_2 PARTITION OF part FOR VALUES FROM (10) TO (20);
     INSERT INTO part SELECT i, i, repeat(i::text, 9000) FROM generate_series(1, 19) i"
for table in sums current notes total; do create "$table" "${queries[$table]}"; done
sql "SELECT pgtrickle.alter_stream_table('current', refresh_mode => 'IMMEDIATE');
     ALTER TABLE sums ADD PRIMARY KEY (g); ALTER TABLE current ADD PRIMARY KEY (id)" >/dev/null

write() {
  sql "INSERT INTO item SELECT max(id) + 1, max(g) + 1, 1 FROM item; DELETE FROM item WHERE id = (SELECT min(id) FROM item);
       UPDATE item SET v = v + 1 WHERE id % 100 = 0; UPDATE part SET v = v + 1"
}
repack() {
  local file="SELECT pg_relation_filenode('$1')" before
  before=$(sql "$file")
  pg_repack --elevel=warning --table="$1"
  [[ $(sql "$file") != "$before" ]]
}
# A refresh of NAME takes that ACTION, and leaves it equal to its query.
expect_refresh() {
  sql "SELECT pgtrickle.refresh_stream_table('$1')" >/dev/null
  expect "$2" sql "SELECT action FROM pgtrickle.get_refresh_history('$1', 1)"
  expect '0|0' sql "SELECT * FROM pgtrickle.verify_stream_table('$1')"
}

write
repack sums
repack current
expect "$(sql "${queries[current]} ORDER BY id")" sql 'TABLE current ORDER BY id'
for table in sums current; do expect_refresh "$table" DIFFERENTIAL; done
expect_refresh total REINITIALIZE

write
repack item
repack part_1
expect "$(sql "${queries[current]} ORDER BY id")" sql 'TABLE current ORDER BY id'
for table in sums current; do expect_refresh "$table" REINITIALIZE; done
expect_refresh notes DIFFERENTIAL

# The rows of a repacked partition are no backfill.
sql "SELECT pgtrickle.create_stream_table('kept', 'SELECT id, v FROM part', 'manual', frozen_where => 'id < 5')" >/dev/null
repack part_1
expect_refresh kept DIFFERENTIAL
expect 0 sql 'SELECT sum(ignored_changes) FROM pgtrickle.pg_stat_stream_tables'

write
pg_repack --elevel=warning --only-indexes --table=sums --table=item
pg_repack --elevel=error --schema=pgtrickle_store
sql "SELECT format('VACUUM FULL %s;', oid::regclass) FROM pg_class
     WHERE relnamespace = 'pgtrickle_store'::regnamespace AND relkind = 'r'" | psql --no-psqlrc --quiet --set=ON_ERROR_STOP=1
for table in sums current notes total; do expect_refresh "$table" DIFFERENTIAL; done
echo "pg_repack: tables follow"
