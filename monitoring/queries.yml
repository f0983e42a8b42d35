# For prometheus-postgres-exporter: pass this file as --extend.query-path, and connect as a member of
# pg_monitor to each database that has stream tables.
pg_trickle_table:
  query: |
    SELECT current_database() AS datname, name AS stream_table, staleness_seconds, target_lag_seconds, pending_rows,
           (status = 'ERROR')::int AS in_error, (status = 'SUSPENDED')::int AS suspended,
           differential_refreshes AS differential_refreshes_total, full_refreshes AS full_refreshes_total,
           failed_refreshes AS failed_refreshes_total, rows_changed AS rows_changed_total,
           refresh_seconds AS refresh_seconds_total, cpu_seconds AS cpu_seconds_total,
           wal_bytes AS wal_bytes_total, rows_read AS rows_read_total, table_bytes, stage_bytes,
           reads_folded AS reads_folded_total, reads_by_query AS reads_by_query_total, rewrites AS rewrites_total,
           ignored_changes AS ignored_changes_total
    FROM pgtrickle.pg_stat_stream_tables
  metrics:
    - datname: {usage: LABEL, description: Database}
    - stream_table: {usage: LABEL, description: Stream table}
    - staleness_seconds: {usage: GAUGE, description: How far the contents are behind their sources}
    - target_lag_seconds: {usage: GAUGE, description: The lag that the schedule aims for}
    - pending_rows: {usage: GAUGE, description: Captured changes not yet applied}
    - table_bytes: {usage: GAUGE, description: Disk taken by the table and its indexes}
    - stage_bytes: {usage: GAUGE, description: Disk taken by its intermediate results}
    - in_error: {usage: GAUGE, description: 1 while the status is ERROR}
    - suspended: {usage: GAUGE, description: 1 while the table is paused}
    - differential_refreshes_total: {usage: COUNTER, description: Refreshes that applied a delta}
    - full_refreshes_total: {usage: COUNTER, description: Refreshes that recomputed}
    - failed_refreshes_total: {usage: COUNTER, description: Refreshes that failed}
    - rows_changed_total: {usage: COUNTER, description: Rows written by refreshes}
    - refresh_seconds_total: {usage: COUNTER, description: Time spent refreshing}
    - cpu_seconds_total: {usage: COUNTER, description: CPU time used by refreshes}
    - wal_bytes_total: {usage: COUNTER, description: WAL written by refreshes}
    - rows_read_total: {usage: COUNTER, description: Rows and index entries read by refreshes}
    - reads_folded_total: {usage: COUNTER, description: Reads answered from the stored rows and the pending changes}
    - reads_by_query_total: {usage: COUNTER, description: Reads that ran the table's query}
    - rewrites_total: {usage: COUNTER, description: Other queries that were answered from the table}
    - ignored_changes_total: {usage: COUNTER, description: Inserts and updates that came too late for frozen rows}

pg_trickle_health:
  query: |
    SELECT current_database() AS datname, check_name,
           max(array_position('{OK,WARN,ERROR}', severity) - 1) AS severity
    FROM pgtrickle.health_check() GROUP BY check_name
  metrics:
    - datname: {usage: LABEL, description: Database}
    - check_name: {usage: LABEL, description: Row of health_check()}
    - severity: {usage: GAUGE, description: "0 for OK, 1 for WARN, 2 for ERROR"}

pg_trickle_memory:
  query: |
    SELECT current_database() AS datname, component, used_bytes, limit_bytes, limit_hits AS limit_hits_total
    FROM pgtrickle.memory_usage()
  metrics:
    - datname: {usage: LABEL, description: Database}
    - component: {usage: LABEL, description: Part of the memory budget}
    - used_bytes: {usage: GAUGE, description: Bytes in use}
    - limit_bytes: {usage: GAUGE, description: The component's ceiling}
    - limit_hits_total: {usage: COUNTER, description: Times the ceiling was reached}

pg_trickle_scheduler:
  master: true
  query: |
    SELECT load_pressure, queued_refreshes, refresh_cpu_share, deferred_refreshes AS deferred_refreshes_total,
           lock_yields AS lock_yields_total
    FROM pgtrickle.scheduler_status()
  metrics:
    - load_pressure: {usage: GAUGE, description: The load that deferral is decided on}
    - queued_refreshes: {usage: GAUGE, description: Refreshes waiting for a worker}
    - refresh_cpu_share: {usage: GAUGE, description: Share of the machine's CPU that refreshes take}
    - deferred_refreshes_total: {usage: COUNTER, description: Refreshes put off because of load}
    - lock_yields_total: {usage: COUNTER, description: Refreshes that gave way to a lock request}
