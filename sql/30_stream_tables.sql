CREATE FUNCTION pgtrickle.create_stream_table(
    name text, query text, schedule text DEFAULT 'calculated', refresh_mode text DEFAULT 'AUTO',
    initialize boolean DEFAULT true, visibility text DEFAULT 'atomic', frozen_where text DEFAULT NULL,
    rewrite boolean DEFAULT false)
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_create_stream_table';
COMMENT ON FUNCTION pgtrickle.create_stream_table IS
  'Creates a table that is kept equal to a query.';

CREATE FUNCTION pgtrickle.create_stream_table_if_not_exists(
    name text, query text, schedule text DEFAULT 'calculated', refresh_mode text DEFAULT 'AUTO',
    initialize boolean DEFAULT true, visibility text DEFAULT 'atomic', frozen_where text DEFAULT NULL,
    rewrite boolean DEFAULT false)
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_create_stream_table_if_not_exists';
COMMENT ON FUNCTION pgtrickle.create_stream_table_if_not_exists IS
  'Creates a stream table unless one of that name exists.';

CREATE FUNCTION pgtrickle.create_or_replace_stream_table(
    name text, query text, schedule text DEFAULT 'calculated', refresh_mode text DEFAULT 'AUTO',
    initialize boolean DEFAULT true, visibility text DEFAULT 'atomic', frozen_where text DEFAULT NULL,
    rewrite boolean DEFAULT false)
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_create_or_replace_stream_table';
COMMENT ON FUNCTION pgtrickle.create_or_replace_stream_table IS
  'Creates a stream table, or gives an existing one this definition.';

CREATE FUNCTION pgtrickle.alter_stream_table(
    name text, query text DEFAULT NULL, schedule text DEFAULT NULL, refresh_mode text DEFAULT NULL,
    status text DEFAULT NULL, visibility text DEFAULT NULL, frozen_where text DEFAULT NULL,
    rewrite boolean DEFAULT NULL)
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_alter_stream_table';
COMMENT ON FUNCTION pgtrickle.alter_stream_table IS
  'Changes the properties that are not null.';

CREATE FUNCTION pgtrickle.drop_stream_table(
    name text, cascade boolean DEFAULT false, if_exists boolean DEFAULT false)
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_drop_stream_table';
COMMENT ON FUNCTION pgtrickle.drop_stream_table IS
  'Drops a stream table, as DROP TABLE does.';

CREATE FUNCTION pgtrickle.refresh_stream_table(name text)
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_refresh_stream_table';
COMMENT ON FUNCTION pgtrickle.refresh_stream_table IS
  'Refreshes a stream table and those upstream of it, in this transaction.';

CREATE FUNCTION pgtrickle.pause_stream_table(name text)
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_pause_stream_table';
COMMENT ON FUNCTION pgtrickle.pause_stream_table IS
  'Stops the scheduled refreshes of a stream table.';

CREATE FUNCTION pgtrickle.resume_stream_table(name text)
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_resume_stream_table';
COMMENT ON FUNCTION pgtrickle.resume_stream_table IS
  'Restarts the scheduled refreshes of a stream table and clears its errors.';

CREATE FUNCTION pgtrickle.repair_stream_table(name text)
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_repair_stream_table';
COMMENT ON FUNCTION pgtrickle.repair_stream_table IS
  'Rebuilds a stream table and everything derived for it.';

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

CREATE FUNCTION pgtrickle.verify_stream_table(name text)
  RETURNS TABLE (missing_rows bigint, extra_rows bigint)
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_verify_stream_table';
COMMENT ON FUNCTION pgtrickle.verify_stream_table IS
  'Refreshes a stream table and compares it with its query.';

CREATE FUNCTION pgtrickle.convert_materialized_view(name text, schedule text DEFAULT 'calculated')
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_convert_materialized_view';
COMMENT ON FUNCTION pgtrickle.convert_materialized_view IS
  'Replaces a materialized view with a stream table, keeping its indexes, grants, comments and dependants.';

CREATE FUNCTION pgtrickle.convert_view(
    name text, refresh_mode text DEFAULT 'IMMEDIATE', schedule text DEFAULT 'calculated')
  RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_convert_view';
COMMENT ON FUNCTION pgtrickle.convert_view IS
  'Replaces a view with a stream table, keeping its name, grants, comments and dependants.';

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

CREATE FUNCTION pgtrickle.get_stream_table_def(name text)
  RETURNS text
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_get_stream_table_def';
COMMENT ON FUNCTION pgtrickle.get_stream_table_def IS
  'The call that would create a stream table again.';

CREATE FUNCTION pgtrickle.explain_st(name text)
  RETURNS TABLE (property text, value text)
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_explain_st';
COMMENT ON FUNCTION pgtrickle.explain_st IS
  'The stages of a stream table, their SQL, its pinned settings and index advice.';

CREATE FUNCTION pgtrickle.explain_query(query text)
  RETURNS TABLE (property text, value text)
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_explain_query';
COMMENT ON FUNCTION pgtrickle.explain_query IS
  'What explain_st would say of a stream table with this query, or of the one that accelerate would create for a query with parameters. It changes nothing.';

CREATE FUNCTION pgtrickle.explain_rewrite(query text)
  RETURNS TABLE (stream_table text, used boolean, reason text)
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_explain_rewrite';
COMMENT ON FUNCTION pgtrickle.explain_rewrite IS
  'For each stream table that shares a source with a query, whether it would answer the query, or why not.';

CREATE FUNCTION pgtrickle.get_refresh_history(name text, max_rows integer DEFAULT 20)
  RETURNS TABLE (refresh_id bigint, data_timestamp timestamptz, start_time timestamptz,
    end_time timestamptz, action text, status text, rows_inserted bigint, rows_updated bigint,
    rows_deleted bigint, batches bigint, duration_ms double precision, error_message text, refresh_reason text)
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_get_refresh_history';
COMMENT ON FUNCTION pgtrickle.get_refresh_history IS
  'The latest refreshes of a stream table, newest first.';

CREATE FUNCTION pgtrickle.refresh_timeline(max_rows integer DEFAULT 50)
  RETURNS TABLE (stream_table text, refresh_id bigint, data_timestamp timestamptz, start_time timestamptz,
    end_time timestamptz, action text, status text, rows_inserted bigint, rows_updated bigint,
    rows_deleted bigint, batches bigint, duration_ms double precision, error_message text, refresh_reason text)
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_refresh_timeline';
COMMENT ON FUNCTION pgtrickle.refresh_timeline IS
  'The latest refreshes of all stream tables, newest first.';
