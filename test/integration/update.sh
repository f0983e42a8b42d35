#!/usr/bin/env bash
# A database made by an earlier release survives the update to this version, in place and from its dump, and
# ends with the objects of a fresh install.
#
#   scripts/with-cluster.sh RELEASED_BUILD_DIR test/integration/update.sh NEW_BUILD_DIR
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

scripts=$(dirname "$0")/../../scripts
new_build=$1
hint='ALTER EXTENSION pg_trickle UPDATE'
export PGOPTIONS=--client-min-messages=warning

declare -A queries=(
  [sums]='SELECT g, sum(n) FROM t GROUP BY g'
  [largest]='SELECT max(sum) FROM sums'
  [words]='SELECT w, count(*) FROM word GROUP BY w'
  [labelled]='SELECT id, label FROM word LEFT JOIN label USING (w)'
  [gradual]='SELECT id, n FROM t'
  [recomputed]='SELECT count(DISTINCT g) FROM t'
  [owned]='SELECT max(c) FROM (SELECT count(*) AS c FROM t GROUP BY g) counts'
  [by_part]='SELECT k, sum(n) FROM parted GROUP BY k'
  [days]='SELECT at::date AS day, count(*) FROM t GROUP BY 1'
  [paused]='SELECT min(n), max(n) FROM t'
  [borrowed]='SELECT sum(twice) FROM doubled'
  [by_hand]='SELECT sum(n) FROM t'
)
scheduled=(sums largest words labelled gradual recomputed owned by_part days borrowed)

call() { sql "SELECT pgtrickle.$1" >/dev/null; }
rows() { for table in "$@"; do sql "SELECT '$table', r::text FROM $table r ORDER BY 2"; done; }

make_database() {
  sql "CREATE EXTENSION pg_trickle; CREATE ROLE app LOGIN; CREATE ROLE reader; GRANT CREATE ON SCHEMA public TO app;
       CREATE TABLE t(id serial PRIMARY KEY, g int, n int, at timestamptz DEFAULT '2026-01-01 20:00+00');
       CREATE TABLE word(id serial PRIMARY KEY, w text); CREATE TABLE label(w text PRIMARY KEY, label text);
       CREATE TABLE parted(k int, n int) PARTITION BY LIST (k); CREATE TABLE rest PARTITION OF parted DEFAULT;
       CREATE TABLE part_1 PARTITION OF parted FOR VALUES IN (1);
       GRANT SELECT, TRIGGER ON t TO app;
       INSERT INTO t(g, n) SELECT i % 5, i FROM generate_series(1, 100) i"
  PGUSER=app sql "CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE RETURN 2 * n; CREATE VIEW doubled AS SELECT twice(n) FROM t"
  write_rows
  for table in sums largest words labelled gradual recomputed by_part paused borrowed; do
    create "$table" "${queries[$table]}" 100ms
  done
  create by_hand "${queries[by_hand]}"
  PGUSER=app create owned "${queries[owned]}" 200ms
  PGTZ=Asia/Tokyo create days "${queries[days]}" 100ms
  call "alter_stream_table('gradual', visibility => 'progressive')"
  call "alter_stream_table('recomputed', refresh_mode => 'FULL')"
  call "pause_stream_table('paused')"
  sql "CREATE UNIQUE INDEX sums_key ON sums (g); CREATE INDEX ON labelled (lower(label)) WHERE id > 0;
       GRANT SELECT ON sums, owned TO reader; GRANT SELECT (w) ON words TO reader;
       COMMENT ON TABLE sums IS 'Sums by group'; COMMENT ON COLUMN words.w IS 'The word'"
  sql "CREATE PROCEDURE migrate() BEGIN ATOMIC
         SELECT pgtrickle.create_or_replace_stream_table('by_hand', '${queries[by_hand]}', 'manual', 'DIFFERENTIAL');
         SELECT pgtrickle.drop_stream_table('absent') WHERE false;
       END"
  [[ $released == 0.87.0 ]] || add_frozen_rows_and_conversions
  # These changes stay pending for the paused table and the manual one.
  write_rows
  expect_scheduled_tables_to_follow
}

# The events of the frozen rows are gone, one row was corrected by hand, and one was erased.
add_frozen_rows_and_conversions() {
  queries+=([former]='SELECT g, max(n) FROM t GROUP BY g')
  scheduled+=(former)
  sql "CREATE VIEW live AS SELECT g, count(*) FROM t GROUP BY g; CREATE MATERIALIZED VIEW former AS ${queries[former]};
       CREATE VIEW above AS SELECT sum(count) FROM live; GRANT SELECT ON live, former TO reader;
       CREATE TABLE event(day date, n int);
       INSERT INTO event VALUES ('2020-01-01', 1), ('2020-01-02', 2), ('2020-01-03', 4), ('2999-01-01', 8)"
  call "convert_view('live', schedule => '100ms')"
  call "convert_materialized_view('former', '100ms')"
  call "create_stream_table('history', 'SELECT day, sum(n) FROM event GROUP BY day', '100ms',
                            frozen_where => 'day < current_date - 7')"
  sql "DELETE FROM event WHERE n < 4; UPDATE history SET sum = 20 WHERE sum = 2; DELETE FROM history WHERE sum = 4"
  sql "CREATE TABLE ticket(id int PRIMARY KEY, closed bool); INSERT INTO ticket VALUES (1, true), (2, true), (3, false)"
  call "create_stream_table('tickets', 'TABLE ticket', 'manual', frozen_where => 'closed')"
  sql "DELETE FROM tickets WHERE id = 1; UPDATE ticket SET closed = true"
}

expect_frozen_rows_and_current_reads() {
  sql "INSERT INTO event VALUES ('2999-01-01', 8), ('2020-01-01', 100)"
  expect '2020-01-01 1,2020-01-02 20,2999-01-01 16' sql "SELECT string_agg(day || ' ' || sum, ',' ORDER BY day) FROM history"
  for _ in 1 2; do
    call "refresh_stream_table('tickets')"
    expect '2 true,3 true' sql "SELECT string_agg(id || ' ' || closed, ',' ORDER BY id) FROM tickets"
    sql "ALTER TABLE ticket DISABLE TRIGGER ALL; UPDATE ticket SET closed = id <> 2"
  done
  expect t sql "BEGIN; INSERT INTO t(g, n) VALUES (0, 0); SELECT sum = (SELECT count(*) FROM t) FROM above; ROLLBACK"
}

restrict_functions() {
  sql "REVOKE ALL ON ALL FUNCTIONS IN SCHEMA pgtrickle FROM PUBLIC; GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgtrickle TO app"
}

# Whether app, and whether reader, may call each function.
callers() {
  sql "SELECT DISTINCT has_function_privilege('app', oid, 'EXECUTE'), has_function_privilege('reader', oid, 'EXECUTE')
       FROM pg_proc WHERE pronamespace = 'pgtrickle'::regnamespace"
}

# Changes the result of every query.
write_rows() {
  sql "INSERT INTO t(g, n) SELECT max(g) + 1, max(n) + 1 FROM t; INSERT INTO t(g, n) VALUES (0, 1), (0, 2);
       UPDATE t SET n = n + 1 WHERE g = 1; DELETE FROM t WHERE id = (SELECT min(id) FROM t WHERE g = 2);
       INSERT INTO label SELECT max(w), 'known' FROM word HAVING count(*) > 0 ON CONFLICT DO NOTHING;
       INSERT INTO word(w) SELECT 'word ' || 1000 + count(*) FROM word; INSERT INTO word(w) VALUES ('common');
       INSERT INTO parted VALUES (1, 1), (2, 2)"
}

write_in_every_way() {
  write_rows
  printf '3\t30\n4\t40\n' | sql "COPY t(g, n) FROM STDIN"
  sql "TRUNCATE label"
  printf '1\t5\n2\t6\n' | sql "COPY parted FROM STDIN"
  sql "ALTER TABLE t ADD COLUMN extra int; CREATE INDEX ON t (g); ALTER TABLE t DROP COLUMN extra"
  sql "CREATE TABLE part_3 PARTITION OF parted FOR VALUES IN (3); INSERT INTO parted VALUES (3, 3); DROP TABLE part_1"
}

# The table is right in the time zone that `days` was made in, which matters to no other.
expect_right() {
  PGTZ=Asia/Tokyo expect 0 sql "SELECT count(*) FROM ((TABLE $1 EXCEPT ALL ${queries[$1]})
                                                      UNION ALL (${queries[$1]} EXCEPT ALL TABLE $1)) differences"
}

expect_scheduled_tables_to_follow() { for table in "${scheduled[@]}"; do expect_right "$table"; done; }

# What users gave their stream tables. A restored one is INITIALIZING until its first refresh.
properties() {
  sql "SELECT name, status = 'SUSPENDED', refresh_mode, schedule, pgtrickle.get_stream_table_def(name) LIKE '%progressive%',
              relowner::regrole, relacl, obj_description(c.oid, 'pg_class'),
              ARRAY(SELECT (attname, format_type(atttypid, atttypmod), attacl, col_description(c.oid, attnum))::text
                    FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
              ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index
                    WHERE indrelid = c.oid AND indisvalid AND indexrelid::regclass::text NOT LIKE 'pgtrickle%' ORDER BY 1)
       FROM pgtrickle.pgt_status() JOIN pg_class c ON c.oid = name::regclass ORDER BY name"
}

expect_to_wait_for_the_update() {
  write_in_every_way
  expect t sql "SELECT bool_or(severity = 'ERROR' AND detail LIKE '%$hint%') FROM pgtrickle.health_check()"
  local report
  if report=$(call "refresh_stream_table('by_hand')" 2>&1) || [[ $report != *"$hint"* ]]; then
    echo "a refresh before the update should fail and say '$hint', but said: $report" >&2
    exit 1
  fi
  expect "$all_rows" rows "${!queries[@]}"
}

expect_whole_and_following() {
  expect "$all_properties" properties
  expect_scheduled_tables_to_follow
  expect "$resting_rows" rows paused by_hand
  call "resume_stream_table('paused')"
  expect_right paused
  sql "CALL migrate()"
  call "refresh_stream_table('by_hand')"
  expect_right by_hand
  [[ $released == 0.87.0 ]] || expect_frozen_rows_and_current_reads

  # Capture that started beside a refresh may cost one more rebuild.
  write_rows
  for table in "${!queries[@]}"; do call "refresh_stream_table('$table')"; done
  write_rows
  expect_scheduled_tables_to_follow
  expect_delta by_hand "${queries[by_hand]}"
  for table in "${scheduled[@]}"; do
    [[ $table == recomputed ]] || expect DIFFERENTIAL sql "
      SELECT action FROM pgtrickle.get_refresh_history('$table') WHERE status = 'COMPLETED' AND action <> 'NO_DATA'
      ORDER BY refresh_id DESC LIMIT 1"
  done
  expect '' sql "SELECT check_name, detail FROM pgtrickle.health_check() WHERE severity = 'ERROR'"
  expect '' sql "SELECT relname FROM pg_class WHERE relnamespace = 'pgtrickle_store'::regnamespace AND relkind = 'v'
                 AND has_any_column_privilege('public', oid, 'SELECT')"
}

# Prints the extension's members and their definitions, and ruins the database. pg_dump can describe every kind
# of object, but only one that belongs to no extension. Anything that the stream tables leave behind shows too.
dismantle() {
  local members="FROM pg_depend d, pg_identify_object(classid, objid, 0) member
    WHERE refclassid = 'pg_extension'::regclass AND deptype = 'e' AND member.identity !~ '^pgtrickle_store\._?buffer_'
      AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_trickle')
      AND NOT EXISTS (SELECT FROM pg_depend part WHERE (part.classid, part.objid, part.deptype) = (d.classid, d.objid, 'i'))"
  sql "DROP SCHEMA public CASCADE"
  sql "REVOKE ALL ON ALL FUNCTIONS IN SCHEMA pgtrickle FROM app; GRANT ALL ON ALL FUNCTIONS IN SCHEMA pgtrickle TO PUBLIC"
  sql "SELECT extversion, extrelocatable, extconfig::regclass[], extcondition FROM pg_extension WHERE extname = 'pg_trickle'"
  sql "SELECT member.type, member.identity $members ORDER BY 1, 2"
  sql "$(sql "SELECT format('ALTER EXTENSION pg_trickle DROP %s %s;', member.type, member.identity) $members")"
  pg_dump --schema-only --exclude-table='pgtrickle_store.buffer_*' | grep -vE '^(\\(un)?restrict |--|$)'
}

released=$(sql "SELECT default_version FROM pg_available_extensions WHERE name = 'pg_trickle'")
make_database
all_properties=$(properties)
all_rows=$(rows "${!queries[@]}")
resting_rows=$(rows paused by_hand)
restrict_functions
pg_dump --file="$PGHOST/released.sql"
pg_dump --format=custom --file="$PGHOST/released.dump"

pg_ctl stop --silent
"$scripts/stage-server.sh" "$new_build" "$PGHOST/new_server"
PATH=$PGHOST/new_server/bin:$PATH
pg_ctl start --silent --log="$PGDATA/server.log"
trap '(($? == 0)) || { echo "in database $PGDATABASE; the log ends:"; tail -20 "$PGDATA/server.log"; } >&2' EXIT

expect_to_wait_for_the_update
sql "$hint"
expect 't|f' callers
expect_whole_and_following
# Only now: a dump cannot describe a stage that a rebuild is replacing.
createdb privileges
pg_dump --schema-only | psql --no-psqlrc --quiet --set=ON_ERROR_STOP=1 --dbname=privileges >/dev/null
PGDATABASE=privileges expect 't|f' callers

for database in from_script from_archive fresh; do createdb "$database"; done
PGDATABASE=from_script
psql --no-psqlrc --quiet --set=ON_ERROR_STOP=1 --file="$PGHOST/released.sql" >/dev/null
expect "$all_rows" rows "${!queries[@]}"
expect f sql "SELECT has_function_privilege('reader', 'pgtrickle.alter_stream_table'::regproc, 'EXECUTE')"
expect_whole_and_following

PGDATABASE=from_archive
pg_restore --exit-on-error --jobs=2 --dbname=from_archive "$PGHOST/released.dump"
expect "$all_rows" rows "${!queries[@]}"
expect f sql "SELECT has_function_privilege('reader', 'pgtrickle.alter_stream_table'::regproc, 'EXECUTE')"
expect_whole_and_following

PGDATABASE=fresh
sql "CREATE EXTENSION pg_trickle"
current=$(sql "SELECT extversion FROM pg_extension WHERE extname = 'pg_trickle'")
dismantle >"$PGHOST/fresh.objects"
for PGDATABASE in postgres from_script from_archive; do
  dismantle >"$PGHOST/$PGDATABASE.objects"
  diff --unified "$PGHOST/fresh.objects" "$PGHOST/$PGDATABASE.objects" >&2
done
if grep 'terminated by signal' "$PGDATA/server.log" >&2; then exit 1; fi
echo "update from $released to $current: stream tables are whole and following, in place and from a dump"
