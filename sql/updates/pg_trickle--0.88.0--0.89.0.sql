\echo Use "ALTER EXTENSION pg_trickle UPDATE" to load this file. \quit

-- Definitions, history and watermarks stay. The rest is derived, so it goes, and each stream table is rebuilt.
DO $$
DECLARE
  statement text;
BEGIN
  FOR statement IN
    SELECT format('DROP %s %s', CASE relkind WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'TABLE' END, c.oid::regclass)
    FROM pg_class c JOIN pg_depend ON classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'
    WHERE relnamespace = 'pgtrickle_store'::regnamespace AND relkind IN ('m', 'r')
      AND relname NOT IN ('history', 'watermarks')
  LOOP
    EXECUTE statement;
  END LOOP;
END $$;

CREATE MATERIALIZED VIEW pgtrickle_store.captures AS
SELECT 0::oid AS source, 0::oid AS only_parent, '{}'::bigint[] AS since, '{}'::bigint[] AS triggers,
       '{}'::bigint[] AS segments, 0::bigint AS retired_bytes
WHERE false WITH NO DATA;
CREATE UNIQUE INDEX captures_key ON pgtrickle_store.captures (source, only_parent);
-- It grows with the partitions, and hardly compresses.
ALTER MATERIALIZED VIEW pgtrickle_store.captures ALTER triggers SET STORAGE EXTERNAL;

CREATE MATERIALIZED VIEW pgtrickle_store.states AS
SELECT 0::oid AS stream_table, '{}'::bigint[] AS frontier, 0 AS gap, '' AS gap_object, '' AS gap_detail,
       0 AS recomputes_in_a_row, 0 AS recompute_cause,
       '' AS fault, '{}'::bigint[] AS needs, '{}'::bigint[] AS activity,
       false AS always_stale, false AS unlogged, 0::oid AS owner,
       0::bigint AS layout, 0::bigint AS storage, 0::bigint AS recorded, 0::bigint AS implicit,
       now() AS data_timestamp, now() AS queued_timestamp,
       0::bigint AS differential_refreshes, 0::bigint AS full_refreshes, 0::bigint AS rows_changed,
       0::bigint AS wal_bytes, 0::bigint AS rows_read,
       0::float8 AS recompute_ms, 0::float8 AS delta_ms_per_row, 0::float8 AS refresh_seconds,
       0::float8 AS recompute_seconds, 0::float8 AS cpu_seconds
WHERE false WITH NO DATA;
CREATE UNIQUE INDEX states_key ON pgtrickle_store.states (stream_table);

CREATE MATERIALIZED VIEW pgtrickle_store.dependencies AS
SELECT 0::oid AS stream_table, '{}'::bigint[] AS recorded, '{}'::bigint[] AS implicit
WHERE false WITH NO DATA;
CREATE UNIQUE INDEX dependencies_key ON pgtrickle_store.dependencies (stream_table);

CREATE MATERIALIZED VIEW pgtrickle_store.consents AS
SELECT 0::oid AS stream_table, '{}'::bigint[] AS authored, '{}'::bigint[] AS forced, '{}'::bigint[] AS opened
WHERE false WITH NO DATA;
CREATE UNIQUE INDEX consents_key ON pgtrickle_store.consents (stream_table);

CREATE MATERIALIZED VIEW pgtrickle_store.partitions AS
SELECT 0::oid AS stream_table, 0::oid AS source, 0::bigint AS digest, '{}'::bigint[] AS leaves
WHERE false WITH NO DATA;
CREATE UNIQUE INDEX partitions_key ON pgtrickle_store.partitions (stream_table, source);

CREATE MATERIALIZED VIEW pgtrickle_store.ignored AS
SELECT 0::oid AS stream_table, 0::bigint AS total, 0::bigint AS recent, now() AS last_at,
       '' AS range_column, 0::oid AS range_type, '' AS lowest, '' AS highest
WHERE false WITH NO DATA;
CREATE UNIQUE INDEX ignored_key ON pgtrickle_store.ignored (stream_table);

CREATE MATERIALIZED VIEW pgtrickle_store.queue AS
SELECT 0::oid AS stream_table, 0::bigint AS batch, ''::bytea AS changes
WHERE false WITH NO DATA;
CREATE INDEX queue_key ON pgtrickle_store.queue (stream_table, batch);

-- A crash empties this together with the unlogged tables that its stream tables depend on.
CREATE UNLOGGED TABLE pgtrickle_store.crash_sentinels (stream_table oid);
CREATE UNIQUE INDEX crash_sentinels_key ON pgtrickle_store.crash_sentinels (stream_table);
ALTER TABLE pgtrickle_store.crash_sentinels ENABLE ROW LEVEL SECURITY;

-- These columns can quote data, which ANALYZE would copy to pg_stats.
ALTER MATERIALIZED VIEW pgtrickle_store.states ALTER gap_detail SET STATISTICS 0, ALTER fault SET STATISTICS 0;
ALTER MATERIALIZED VIEW pgtrickle_store.ignored ALTER lowest SET STATISTICS 0, ALTER highest SET STATISTICS 0;
ALTER MATERIALIZED VIEW pgtrickle_store.queue ALTER changes SET STATISTICS 0;

-- The format of everything derived. The library touches none of it unless this is its own number.
CREATE OR REPLACE VIEW pgtrickle_store.format AS SELECT 3 AS version;

CREATE FUNCTION pgtrickle_store.may_see_stored_rows(oid) RETURNS boolean
  LANGUAGE c STABLE PARALLEL RESTRICTED STRICT AS 'MODULE_PATHNAME', 'pg_trickle_may_see_stored_rows';
COMMENT ON FUNCTION pgtrickle_store.may_see_stored_rows IS 'Whether pg_stats may show the current role this table.';
GRANT EXECUTE ON FUNCTION pgtrickle_store.may_see_stored_rows TO PUBLIC;

CREATE FUNCTION pgtrickle_store.distributed_definition() RETURNS trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_distributed_definition';
COMMENT ON FUNCTION pgtrickle_store.distributed_definition IS
  'Carries the definition of a distributed stream table to its shards, in its arguments.';
GRANT EXECUTE ON FUNCTION pgtrickle_store.distributed_definition TO PUBLIC;

CREATE FUNCTION pgtrickle_store.watched_time(text) RETURNS text
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_watched_time';
COMMENT ON FUNCTION pgtrickle_store.watched_time IS 'Notices text such as "today" on its way to a cast in a function.';
GRANT EXECUTE ON FUNCTION pgtrickle_store.watched_time TO PUBLIC;

-- These gain a last parameter in place, so that they keep their owners, privileges and dependants.
DO $$
DECLARE
  change record;
BEGIN
  FOR change IN
    SELECT oid, CASE proname WHEN 'alter_stream_table' THEN 'NULL' ELSE 'false' END AS otherwise FROM pg_proc
    WHERE pronamespace = 'pgtrickle'::regnamespace AND prosrc = 'pg_trickle_' || proname
      AND proname IN ('create_stream_table', 'create_stream_table_if_not_exists', 'create_or_replace_stream_table',
                      'alter_stream_table')
  LOOP
    EXECUTE format('CREATE FUNCTION pgtrickle_store.wider(%s, rewrite boolean DEFAULT %s) RETURNS void BEGIN ATOMIC END',
                   pg_get_function_arguments(change.oid), change.otherwise);
    UPDATE pg_proc kept SET (pronargs, pronargdefaults, proargtypes, proargnames, proargdefaults) =
        (wider.pronargs, wider.pronargdefaults, wider.proargtypes, wider.proargnames, wider.proargdefaults)
    FROM pg_proc wider
    WHERE kept.oid = change.oid AND wider.proname = 'wider' AND wider.pronamespace = 'pgtrickle_store'::regnamespace;
    DROP FUNCTION pgtrickle_store.wider;
  END LOOP;
END $$;

-- And this a last column.
UPDATE pg_proc SET proallargtypes = proallargtypes || 'boolean'::regtype::oid, proargmodes = proargmodes || 't'::"char",
                   proargnames = proargnames || 'rewrite'::text
WHERE oid = 'pgtrickle.stream_table_definitions()'::regprocedure;

CREATE FUNCTION pgtrickle_store.defining_query(oid) RETURNS text
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'pg_trickle_defining_query';
COMMENT ON FUNCTION pgtrickle_store.defining_query IS 'Prints a stream table''s query, even while it is being replaced.';
GRANT EXECUTE ON FUNCTION pgtrickle_store.defining_query TO PUBLIC;

CREATE OR REPLACE VIEW pgtrickle.pgt_stream_tables AS
SELECT relid AS pgt_relid, nspname::text AS pgt_schema, relname::text AS pgt_name,
       btrim(pgtrickle_store.defining_query(relid), ' ;') AS defining_query, schedule, refresh_mode, visibility,
       frozen_where, status, is_populated, data_timestamp, last_refresh_at, consecutive_errors, rewrite
FROM pgtrickle.stream_table_definitions()
JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = relnamespace;

CREATE FUNCTION pgtrickle.explain_rewrite(query text)
  RETURNS TABLE (stream_table text, used boolean, reason text)
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_explain_rewrite';
COMMENT ON FUNCTION pgtrickle.explain_rewrite IS
  'For each stream table that shares a source with a query, whether it would answer the query, or why not.';

CREATE TYPE pgtrickle_store.aggregate_state;

CREATE FUNCTION pgtrickle_store.aggregate_state_in(cstring) RETURNS pgtrickle_store.aggregate_state
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_aggregate_state_in';
COMMENT ON FUNCTION pgtrickle_store.aggregate_state_in IS 'Gives a state that no aggregate accepts.';

CREATE FUNCTION pgtrickle_store.aggregate_state_out(pgtrickle_store.aggregate_state) RETURNS cstring
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_aggregate_state_out';
COMMENT ON FUNCTION pgtrickle_store.aggregate_state_out IS 'Shows any state as empty text.';

CREATE TYPE pgtrickle_store.aggregate_state
  (INPUT = pgtrickle_store.aggregate_state_in, OUTPUT = pgtrickle_store.aggregate_state_out, STORAGE = extended);
COMMENT ON TYPE pgtrickle_store.aggregate_state IS 'The state of an aggregate that has a combine function.';
GRANT USAGE ON TYPE pgtrickle_store.aggregate_state TO PUBLIC;

CREATE FUNCTION pgtrickle_store.add_row_to_state(internal, integer, VARIADIC "any") RETURNS internal
  LANGUAGE c IMMUTABLE AS 'MODULE_PATHNAME', 'pg_trickle_add_row_to_state';
COMMENT ON FUNCTION pgtrickle_store.add_row_to_state IS 'The transition function of state_of.';

CREATE FUNCTION pgtrickle_store.add_state_to_state(internal, integer, pgtrickle_store.aggregate_state, VARIADIC "any")
  RETURNS internal LANGUAGE c IMMUTABLE AS 'MODULE_PATHNAME', 'pg_trickle_add_state_to_state';
COMMENT ON FUNCTION pgtrickle_store.add_state_to_state IS 'The transition function of sum_states.';

CREATE FUNCTION pgtrickle_store.store_state(internal) RETURNS pgtrickle_store.aggregate_state
  LANGUAGE c IMMUTABLE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_store_state';
COMMENT ON FUNCTION pgtrickle_store.store_state IS 'The final function of state_of and sum_states.';

CREATE AGGREGATE pgtrickle_store.state_of(integer, VARIADIC "any")
  (SFUNC = pgtrickle_store.add_row_to_state, STYPE = internal, FINALFUNC = pgtrickle_store.store_state,
   FINALFUNC_MODIFY = SHAREABLE);
COMMENT ON AGGREGATE pgtrickle_store.state_of(integer, VARIADIC "any") IS
  'The state of the named aggregate over weighted rows.';

CREATE AGGREGATE pgtrickle_store.sum_states(integer, pgtrickle_store.aggregate_state, VARIADIC "any")
  (SFUNC = pgtrickle_store.add_state_to_state, STYPE = internal, FINALFUNC = pgtrickle_store.store_state,
   FINALFUNC_MODIFY = SHAREABLE);
COMMENT ON AGGREGATE pgtrickle_store.sum_states(integer, pgtrickle_store.aggregate_state, VARIADIC "any") IS
  'Combines weighted states of the named aggregate.';

CREATE FUNCTION pgtrickle_store.combine_states(pgtrickle_store.aggregate_state, pgtrickle_store.aggregate_state,
                                               VARIADIC "any") RETURNS pgtrickle_store.aggregate_state
  LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'pg_trickle_combine_states';
COMMENT ON FUNCTION pgtrickle_store.combine_states IS 'Combines two states of the named aggregate.';

CREATE FUNCTION pgtrickle_store.result_of(pgtrickle_store.aggregate_state, anyelement, VARIADIC "any")
  RETURNS anyelement LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'pg_trickle_result_of';
COMMENT ON FUNCTION pgtrickle_store.result_of IS 'The result of the named aggregate, from its state.';

GRANT EXECUTE ON FUNCTION pgtrickle_store.aggregate_state_in, pgtrickle_store.aggregate_state_out,
  pgtrickle_store.add_row_to_state, pgtrickle_store.add_state_to_state, pgtrickle_store.store_state,
  pgtrickle_store.state_of, pgtrickle_store.sum_states, pgtrickle_store.combine_states, pgtrickle_store.result_of TO
  PUBLIC;

CREATE FUNCTION pgtrickle.recompute_frozen(name text, condition text DEFAULT 'true')
  RETURNS bigint
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_recompute_frozen';
COMMENT ON FUNCTION pgtrickle.recompute_frozen IS
  'Derives the frozen rows that meet a condition from the sources again, and returns how many changed.';

CREATE FUNCTION pgtrickle.accept_frozen(name text)
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_accept_frozen';
COMMENT ON FUNCTION pgtrickle.accept_frozen IS
  'Takes the frozen rows that may lack changes as they are, so that health_check() no longer names them.';

CREATE FUNCTION pgtrickle.accelerate(query text, name text DEFAULT NULL)
  RETURNS text
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_accelerate';
COMMENT ON FUNCTION pgtrickle.accelerate IS
  'Creates the stream table from which the planner can answer an application''s query, and returns its name.';

CREATE FUNCTION pgtrickle.advise(max_rows integer DEFAULT 10)
  RETURNS TABLE (query text, calls bigint, seconds_saved double precision, seconds_of_upkeep double precision,
    bytes bigint, statement text, note text)
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_advise';
COMMENT ON FUNCTION pgtrickle.advise IS
  'The queries in pg_stat_statements that are most worth accelerating. It changes nothing.';

COMMENT ON FUNCTION pgtrickle.explain_query IS
  'What explain_st would say of a stream table with this query, or of the one that accelerate would create for a query with parameters. It changes nothing.';

CREATE FUNCTION pgtrickle.stream_table_bills()
RETURNS TABLE (relid oid, cpu_seconds float8, wal_bytes bigint, rows_read bigint, ignored_changes bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_stream_table_bills';
COMMENT ON FUNCTION pgtrickle.stream_table_bills IS
  'What refreshes have used and ignored, in the view pg_stat_stream_tables.';

CREATE FUNCTION pgtrickle.stream_table_reads()
RETURNS TABLE (relid oid, reads_folded bigint, reads_by_query bigint, rewrites bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_stream_table_reads';
COMMENT ON FUNCTION pgtrickle.stream_table_reads IS 'How reads were answered, in the view pg_stat_stream_tables.';

CREATE OR REPLACE VIEW pgtrickle.pg_stat_stream_tables AS
SELECT * FROM pgtrickle.stream_table_stats() LEFT JOIN pgtrickle.stream_table_sizes() USING (relid)
  LEFT JOIN pgtrickle.stream_table_bills() USING (relid) LEFT JOIN pgtrickle.stream_table_reads() USING (relid);

COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.relid IS 'The table''s OID.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.name IS 'Its name, with its schema.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.status IS 'INITIALIZING, ACTIVE, SUSPENDED or ERROR.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.staleness_seconds IS 'How far it is behind its sources.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.target_lag_seconds IS 'The lag that its schedule aims at.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.pending_rows IS 'Captured changes that it has yet to apply.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.consecutive_errors IS 'Scheduled refreshes that have failed in a row.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.differential_refreshes IS 'Refreshes by deltas alone.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.full_refreshes IS 'Fills, recomputes and rebuilds.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.failed_refreshes IS 'Refreshes that failed.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.rows_changed IS 'Rows that refreshes wrote to it.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.refresh_seconds IS 'The time that its refreshes took.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.table_bytes IS 'Its size on disk, with indexes.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.stage_bytes IS 'The size of its stages, with indexes.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.cpu_seconds IS 'The CPU time of its refreshes.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.wal_bytes IS 'The WAL that its refreshes wrote.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.rows_read IS 'Rows and index entries that its refreshes read.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.ignored_changes IS 'Changes too late for its frozen rows.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.reads_folded IS 'IMMEDIATE reads that used its stored rows.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.reads_by_query IS 'IMMEDIATE reads that ran its query.';
COMMENT ON COLUMN pgtrickle.pg_stat_stream_tables.rewrites IS 'Queries on its sources that it answered.';

COMMENT ON COLUMN pgtrickle.pgt_stream_tables.pgt_relid IS 'The table''s OID.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.pgt_schema IS 'Its schema, without quotes.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.pgt_name IS 'Its name, without quotes.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.defining_query IS 'Its query, as PostgreSQL prints it.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.schedule IS 'How often it is refreshed.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.refresh_mode IS 'AUTO, DIFFERENTIAL, IMMEDIATE or FULL.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.visibility IS 'Whether a refresh is atomic or progressive.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.frozen_where IS 'The condition under which a row freezes.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.status IS 'INITIALIZING, ACTIVE, SUSPENDED or ERROR.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.is_populated IS 'Whether it has been filled.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.data_timestamp IS 'The time as of which its rows are right.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.last_refresh_at IS 'When its last completed refresh ended.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.consecutive_errors IS 'Scheduled refreshes that have failed in a row.';
COMMENT ON COLUMN pgtrickle.pgt_stream_tables.rewrite IS 'Whether the planner may answer queries from it.';

-- Each function that this update has made, also on its way from an earlier release, gets the owner and privileges
-- of its nearest relative. GRANT would record them as the extension's own, and a dump would then leave them out.
DO $$
DECLARE
  pair record;
BEGIN
  FOR pair IN
    SELECT made.oid AS made, model.oid AS model, model.proowner, model.proacl
    FROM (VALUES ('convert_view', 'convert_materialized_view'), ('explain_query', 'explain_st'),
                 ('stream_table_sizes', 'stream_table_stats'), ('stream_table_definitions', 'pgt_status'),
                 ('refresh_progress', 'pgt_status'), ('explain_rewrite', 'explain_st'),
                 ('recompute_frozen', 'repair_stream_table'),
                 ('accept_frozen', 'repair_stream_table'), ('stream_table_reads', 'stream_table_stats'),
                 ('stream_table_bills', 'stream_table_stats'), ('accelerate', 'create_stream_table'),
                 ('advise', 'explain_st')) names(made, model)
    JOIN pg_proc made ON made.proname = names.made AND made.prosrc = 'pg_trickle_' || names.made
    JOIN pg_proc model ON model.proname = names.model AND model.prosrc = 'pg_trickle_' || names.model
    WHERE (made.pronamespace, model.pronamespace) = ('pgtrickle'::regnamespace, 'pgtrickle'::regnamespace)
      AND made.xmin = (SELECT xmin FROM pg_class WHERE oid = 'pgtrickle_store.states_key'::regclass)
  LOOP
    EXECUTE format('ALTER FUNCTION %s OWNER TO %s', pair.made::regprocedure, pair.proowner::regrole);
    UPDATE pg_proc SET proacl = pair.proacl WHERE oid = pair.made;
    DELETE FROM pg_shdepend
    WHERE (classid, objid, deptype) = ('pg_proc'::regclass, pair.made, 'a')
      AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database());
    INSERT INTO pg_shdepend
    SELECT dbid, classid, pair.made, objsubid, refclassid, refobjid, deptype FROM pg_shdepend
    WHERE (classid, objid, deptype) = ('pg_proc'::regclass, pair.model, 'a')
      AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database());
  END LOOP;
END $$;
