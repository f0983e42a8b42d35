\echo Use "CREATE EXTENSION pg_trickle" to load this file. \quit

CREATE SCHEMA pgtrickle;
COMMENT ON SCHEMA pgtrickle IS 'Stream tables: create, refresh and watch them.';
CREATE SCHEMA pgtrickle_store;
COMMENT ON SCHEMA pgtrickle_store IS 'What pg_trickle keeps for stream tables. Not for direct use.';
GRANT USAGE ON SCHEMA pgtrickle, pgtrickle_store TO PUBLIC;

CREATE SEQUENCE pgtrickle_store.serial_numbers;

-- Bookkeeping, read and written only from C. These are materialized views because no publication can
-- include one, and unpopulated so that no query can read one.
CREATE MATERIALIZED VIEW pgtrickle_store.history AS
SELECT 0::oid AS stream_table, 0::bigint AS refresh_id, now() AS data_timestamp, now() AS start_time,
       now() AS end_time, '' AS action, '' AS status, 0::bigint AS rows_inserted, 0::bigint AS rows_updated,
       0::bigint AS rows_deleted, 0::bigint AS batches, '' AS error_message, '' AS refresh_reason
WHERE false WITH NO DATA;
CREATE INDEX history_key ON pgtrickle_store.history (stream_table, refresh_id DESC);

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

CREATE MATERIALIZED VIEW pgtrickle_store.watermarks AS
SELECT 0::oid AS stream_table, now() AS frozen_at, now() AS restored_at
WHERE false WITH NO DATA;
CREATE UNIQUE INDEX watermarks_key ON pgtrickle_store.watermarks (stream_table);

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
ALTER MATERIALIZED VIEW pgtrickle_store.history
  ALTER error_message SET STATISTICS 0, ALTER refresh_reason SET STATISTICS 0;

-- The format of everything derived. The library touches none of it unless this is its own number.
CREATE VIEW pgtrickle_store.format AS SELECT 3 AS version;
