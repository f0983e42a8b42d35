\echo Use "ALTER EXTENSION pg_trickle UPDATE" to load this file. \quit

-- Definitions and history stay. The rest is derived, so it goes, and each stream table is rebuilt.
DO $$
DECLARE
  statement text;
BEGIN
  FOR statement IN
    SELECT format('DROP %s %s', CASE relkind WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'TABLE' END, c.oid::regclass)
    FROM pg_class c JOIN pg_depend ON classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'
    WHERE relnamespace = 'pgtrickle_store'::regnamespace AND relkind IN ('m', 'r') AND relname <> 'history'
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
       '' AS fault, '{}'::bigint[] AS needs, false AS always_stale, false AS unlogged, 0::oid AS owner,
       0::bigint AS layout, 0::bigint AS storage, 0::bigint AS recorded, 0::bigint AS implicit,
       now() AS data_timestamp, now() AS queued_timestamp,
       0::bigint AS differential_refreshes, 0::bigint AS full_refreshes, 0::bigint AS rows_changed,
       0::float8 AS recompute_ms, 0::float8 AS delta_ms_per_row, 0::float8 AS refresh_seconds,
       0::float8 AS recompute_seconds
WHERE false WITH NO DATA;
CREATE UNIQUE INDEX states_key ON pgtrickle_store.states (stream_table);

CREATE MATERIALIZED VIEW pgtrickle_store.dependencies AS
SELECT 0::oid AS stream_table, '{}'::bigint[] AS recorded, '{}'::bigint[] AS implicit
WHERE false WITH NO DATA;
CREATE UNIQUE INDEX dependencies_key ON pgtrickle_store.dependencies (stream_table);

CREATE MATERIALIZED VIEW pgtrickle_store.partitions AS
SELECT 0::oid AS stream_table, 0::oid AS source, 0::bigint AS digest, '{}'::bigint[] AS leaves
WHERE false WITH NO DATA;
CREATE UNIQUE INDEX partitions_key ON pgtrickle_store.partitions (stream_table, source);

CREATE MATERIALIZED VIEW pgtrickle_store.watermarks AS
SELECT 0::oid AS stream_table, now() AS frozen_at, now() AS restored_at
WHERE false WITH NO DATA;
CREATE UNIQUE INDEX watermarks_key ON pgtrickle_store.watermarks (stream_table);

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
ALTER MATERIALIZED VIEW pgtrickle_store.queue ALTER changes SET STATISTICS 0;
ALTER MATERIALIZED VIEW pgtrickle_store.history
  ALTER error_message SET STATISTICS 0, ALTER refresh_reason SET STATISTICS 0;

-- The format of everything derived. The library touches none of it unless this is its own number.
CREATE VIEW pgtrickle_store.format AS SELECT 2 AS version;
DELETE FROM pg_statistic WHERE starelid = 'pgtrickle_store.history'::regclass;

CREATE FUNCTION pgtrickle_store.capture_insert(bigint, tid) RETURNS boolean
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'pg_trickle_capture_insert';
COMMENT ON FUNCTION pgtrickle_store.capture_insert IS 'Records an inserted row before its trigger is queued.';

DROP EVENT TRIGGER pg_trickle_after_ddl;
CREATE EVENT TRIGGER pg_trickle_after_ddl ON ddl_command_end
  WHEN TAG IN ('ALTER TABLE', 'CREATE VIEW', 'CREATE TRIGGER', 'CREATE PUBLICATION', 'ALTER PUBLICATION',
               'ALTER EXTENSION', 'GRANT', 'REVOKE')
  EXECUTE FUNCTION pgtrickle_store.after_ddl();
ALTER EVENT TRIGGER pg_trickle_after_ddl ENABLE ALWAYS;

CREATE FUNCTION pgtrickle_store.accumulate_moments(internal, integer, integer, float8, float8) RETURNS internal
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_accumulate_moments';
COMMENT ON FUNCTION pgtrickle_store.accumulate_moments IS 'The transition function of moments.';

CREATE FUNCTION pgtrickle_store.finish_moments(internal) RETURNS bytea
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_finish_moments';
COMMENT ON FUNCTION pgtrickle_store.finish_moments IS 'The final function of moments.';

CREATE AGGREGATE pgtrickle_store.moments(integer, integer, float8, float8)
  (SFUNC = pgtrickle_store.accumulate_moments, STYPE = internal, SSPACE = 400,
   FINALFUNC = pgtrickle_store.finish_moments, PARALLEL = SAFE);
COMMENT ON AGGREGATE pgtrickle_store.moments(integer, integer, float8, float8) IS
  'Exact sums of the powers and products of weighted floats.';

CREATE FUNCTION pgtrickle_store.accumulate_sum_moments(internal, integer, bytea) RETURNS internal
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_accumulate_sum_moments';
COMMENT ON FUNCTION pgtrickle_store.accumulate_sum_moments IS 'The transition function of sum_moments.';

CREATE AGGREGATE pgtrickle_store.sum_moments(integer, bytea)
  (SFUNC = pgtrickle_store.accumulate_sum_moments, STYPE = internal, SSPACE = 400,
   FINALFUNC = pgtrickle_store.finish_moments, PARALLEL = SAFE);
COMMENT ON AGGREGATE pgtrickle_store.sum_moments(integer, bytea) IS 'Adds up weighted results of moments.';

CREATE FUNCTION pgtrickle_store.add_moments(bytea, bytea) RETURNS bytea
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_add_moments';
COMMENT ON FUNCTION pgtrickle_store.add_moments IS 'Adds two results of moments.';

CREATE FUNCTION pgtrickle_store.statistic(text, bytea) RETURNS float8
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_statistic';
COMMENT ON FUNCTION pgtrickle_store.statistic IS 'The named aggregate, from a result of moments.';

CREATE FUNCTION pgtrickle_store.times(interval, integer) RETURNS interval
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_times';
COMMENT ON FUNCTION pgtrickle_store.times IS 'An exact multiple of an interval.';

CREATE FUNCTION pgtrickle_store.fixed_time(text) RETURNS text
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_fixed_time';
COMMENT ON FUNCTION pgtrickle_store.fixed_time IS 'Refuses text such as "today", which names no fixed time.';

-- Writers and owners call these, whatever the default privileges say.
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgtrickle_store TO PUBLIC;

-- These gain a last parameter. No DDL can do that to a function, and dropping it would lose its privileges, or
-- fail for what depends on it. So the new form is made, and its parameters are copied to the old one's row.
DO $$
DECLARE
  change record;
BEGIN
  FOR change IN
    SELECT oid, parameter FROM pg_proc JOIN (VALUES
        ('create_stream_table', 'frozen_where text DEFAULT NULL'),
        ('create_stream_table_if_not_exists', 'frozen_where text DEFAULT NULL'),
        ('create_or_replace_stream_table', 'frozen_where text DEFAULT NULL'),
        ('alter_stream_table', 'frozen_where text DEFAULT NULL'),
        ('drop_stream_table', 'if_exists boolean DEFAULT false')) added(name, parameter) ON name = proname
    WHERE pronamespace = 'pgtrickle'::regnamespace AND prosrc = 'pg_trickle_' || proname
  LOOP
    EXECUTE format('CREATE FUNCTION pgtrickle_store.wider(%s, %s) RETURNS void BEGIN ATOMIC END',
                   pg_get_function_arguments(change.oid), change.parameter);
    UPDATE pg_proc kept SET (pronargs, pronargdefaults, proargtypes, proargnames, proargdefaults) =
        (wider.pronargs, wider.pronargdefaults, wider.proargtypes, wider.proargnames, wider.proargdefaults)
    FROM pg_proc wider
    WHERE kept.oid = change.oid AND wider.proname = 'wider' AND wider.pronamespace = 'pgtrickle_store'::regnamespace;
    DROP FUNCTION pgtrickle_store.wider;
  END LOOP;
END $$;

CREATE FUNCTION pgtrickle.convert_view(
    name text, refresh_mode text DEFAULT 'IMMEDIATE', schedule text DEFAULT 'calculated')
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_convert_view';
COMMENT ON FUNCTION pgtrickle.convert_view IS
  'Replaces a view with a stream table, keeping its name, grants, comments and dependants.';

COMMENT ON FUNCTION pgtrickle.convert_materialized_view IS
  'Replaces a materialized view with a stream table, keeping its indexes, grants, comments and dependants.';

CREATE FUNCTION pgtrickle.explain_query(query text)
  RETURNS TABLE (property text, value text)
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_explain_query';
COMMENT ON FUNCTION pgtrickle.explain_query IS
  'What explain_st would say of a stream table with this query. It changes nothing.';

CREATE FUNCTION pgtrickle.stream_table_sizes()
RETURNS TABLE (relid oid, table_bytes bigint, stage_bytes bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_stream_table_sizes';
COMMENT ON FUNCTION pgtrickle.stream_table_sizes IS 'The sizes in the view pg_stat_stream_tables.';

CREATE OR REPLACE VIEW pgtrickle.pg_stat_stream_tables AS
SELECT * FROM pgtrickle.stream_table_stats() LEFT JOIN pgtrickle.stream_table_sizes() USING (relid);

CREATE FUNCTION pgtrickle.stream_table_definitions()
RETURNS TABLE (relid oid, query_view oid, schedule text, refresh_mode text, visibility text, frozen_where text,
               status text, is_populated boolean, data_timestamp timestamptz, last_refresh_at timestamptz,
               consecutive_errors integer)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_stream_table_definitions';
COMMENT ON FUNCTION pgtrickle.stream_table_definitions IS 'The rows of the view pgt_stream_tables.';

CREATE VIEW pgtrickle.pgt_stream_tables AS
SELECT relid AS pgt_relid, nspname::text AS pgt_schema, relname::text AS pgt_name,
       btrim(pg_get_viewdef(query_view), ' ;') AS defining_query, schedule, refresh_mode, visibility, frozen_where,
       status, is_populated, data_timestamp, last_refresh_at, consecutive_errors
FROM pgtrickle.stream_table_definitions()
JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = relnamespace;
COMMENT ON VIEW pgtrickle.pgt_stream_tables IS 'The definition and state of each stream table.';
GRANT SELECT ON pgtrickle.pgt_stream_tables TO PUBLIC;

CREATE FUNCTION pgtrickle.refresh_progress()
RETURNS TABLE (pid integer, name text, phase text, stage integer, stages integer, rows_done bigint,
               started_at timestamptz)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_refresh_progress';
COMMENT ON FUNCTION pgtrickle.refresh_progress IS 'Each running create, refresh or rebuild, committed or not.';
