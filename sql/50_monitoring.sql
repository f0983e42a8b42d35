-- Monitoring. Status is shown to whoever may read a stream table, and the rest to its owner and to pg_monitor.

CREATE FUNCTION pgtrickle.pgt_status()
RETURNS TABLE (name text, status text, refresh_mode text, is_populated boolean, consecutive_errors integer,
               schedule text, data_timestamp timestamptz, staleness interval, stale_reason text,
               blocked_by_pid integer, next_refresh_at timestamptz, last_error text)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_pgt_status';
COMMENT ON FUNCTION pgtrickle.pgt_status IS 'The state of each stream table, how far behind it is, and why.';

CREATE FUNCTION pgtrickle.health_check()
RETURNS TABLE (check_name text, severity text, detail text)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_health_check';
COMMENT ON FUNCTION pgtrickle.health_check IS 'What is wrong, if anything, and what to do about it.';

CREATE FUNCTION pgtrickle.memory_usage()
RETURNS TABLE (component text, used_bytes bigint, peak_bytes bigint, limit_bytes bigint, limit_hits bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_memory_usage';
COMMENT ON FUNCTION pgtrickle.memory_usage IS 'The use of each ceiling derived from pg_trickle.memory_budget_mb.';

CREATE FUNCTION pgtrickle.scheduler_status()
RETURNS TABLE (load_pressure float8, deferring boolean, deferred_refreshes bigint, running_refreshes integer,
               queued_refreshes integer, lock_yields bigint, refresh_cpu_seconds float8,
               refresh_cpu_share float8)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_scheduler_status';
COMMENT ON FUNCTION pgtrickle.scheduler_status IS 'The load that the scheduler sees, and what refreshes cost.';

CREATE FUNCTION pgtrickle.change_buffer_sizes()
RETURNS TABLE (stream_table text, source_table text, pending_rows bigint, buffer_bytes bigint,
               captured_columns text[])
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_change_buffer_sizes';
COMMENT ON FUNCTION pgtrickle.change_buffer_sizes IS 'The changes that wait for each stream table, by source.';

CREATE FUNCTION pgtrickle.dependency_tree()
RETURNS TABLE (tree_line text, node text, node_type text, depth integer, status text, refresh_mode text)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_dependency_tree';
COMMENT ON FUNCTION pgtrickle.dependency_tree IS 'Each stream table, above the tables that it reads.';

CREATE FUNCTION pgtrickle.stream_table_stats()
RETURNS TABLE (relid oid, name text, status text, staleness_seconds float8, target_lag_seconds float8,
               pending_rows bigint, consecutive_errors integer, differential_refreshes bigint,
               full_refreshes bigint, failed_refreshes bigint, rows_changed bigint, refresh_seconds float8)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_stream_table_stats';
COMMENT ON FUNCTION pgtrickle.stream_table_stats IS 'The rows of the view pg_stat_stream_tables.';

CREATE FUNCTION pgtrickle.stream_table_sizes()
RETURNS TABLE (relid oid, table_bytes bigint, stage_bytes bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_stream_table_sizes';
COMMENT ON FUNCTION pgtrickle.stream_table_sizes IS 'The sizes in the view pg_stat_stream_tables.';

CREATE FUNCTION pgtrickle.stream_table_bills()
RETURNS TABLE (relid oid, cpu_seconds float8, wal_bytes bigint, rows_read bigint, ignored_changes bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_stream_table_bills';
COMMENT ON FUNCTION pgtrickle.stream_table_bills IS
  'What refreshes have used and ignored, in the view pg_stat_stream_tables.';

CREATE FUNCTION pgtrickle.stream_table_reads()
RETURNS TABLE (relid oid, reads_folded bigint, reads_by_query bigint, rewrites bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_stream_table_reads';
COMMENT ON FUNCTION pgtrickle.stream_table_reads IS 'How reads were answered, in the view pg_stat_stream_tables.';

CREATE VIEW pgtrickle.pg_stat_stream_tables AS
SELECT * FROM pgtrickle.stream_table_stats() LEFT JOIN pgtrickle.stream_table_sizes() USING (relid)
  LEFT JOIN pgtrickle.stream_table_bills() USING (relid) LEFT JOIN pgtrickle.stream_table_reads() USING (relid);
COMMENT ON VIEW pgtrickle.pg_stat_stream_tables IS 'Gauges and counters of each stream table, for exporters.';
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
GRANT SELECT ON pgtrickle.pg_stat_stream_tables TO PUBLIC;

CREATE FUNCTION pgtrickle.stream_table_definitions()
RETURNS TABLE (relid oid, query_view oid, schedule text, refresh_mode text, visibility text, frozen_where text,
               status text, is_populated boolean, data_timestamp timestamptz, last_refresh_at timestamptz,
               consecutive_errors integer, rewrite boolean)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_stream_table_definitions';
COMMENT ON FUNCTION pgtrickle.stream_table_definitions IS 'The rows of the view pgt_stream_tables.';

CREATE VIEW pgtrickle.pgt_stream_tables AS
SELECT relid AS pgt_relid, nspname::text AS pgt_schema, relname::text AS pgt_name,
       btrim(pgtrickle_store.defining_query(relid), ' ;') AS defining_query, schedule, refresh_mode, visibility,
       frozen_where, status, is_populated, data_timestamp, last_refresh_at, consecutive_errors, rewrite
FROM pgtrickle.stream_table_definitions()
JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = relnamespace;
COMMENT ON VIEW pgtrickle.pgt_stream_tables IS 'The definition and state of each stream table.';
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
GRANT SELECT ON pgtrickle.pgt_stream_tables TO PUBLIC;

CREATE FUNCTION pgtrickle.refresh_progress()
RETURNS TABLE (pid integer, name text, phase text, stage integer, stages integer, rows_done bigint,
               started_at timestamptz)
LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_refresh_progress';
COMMENT ON FUNCTION pgtrickle.refresh_progress IS 'Each running create, refresh or rebuild, committed or not.';
