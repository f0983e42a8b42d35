# Each alert fires for the one series that deserves it.
rule_files: [../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'pg_trickle_table_staleness_seconds{stream_table="late"}', values: 100+60x10}
      - {series: 'pg_trickle_table_target_lag_seconds{stream_table="late"}', values: 1+0x10}
      - {series: 'pg_trickle_table_suspended{stream_table="late"}', values: 0+0x10}
      - {series: 'pg_trickle_table_staleness_seconds{stream_table="paused"}', values: 100+60x10}
      - {series: 'pg_trickle_table_target_lag_seconds{stream_table="paused"}', values: 1+0x10}
      - {series: 'pg_trickle_table_suspended{stream_table="paused"}', values: 1+0x10}
      - {series: 'pg_trickle_table_staleness_seconds{stream_table="hourly"}', values: 100+60x10}
      - {series: 'pg_trickle_table_target_lag_seconds{stream_table="hourly"}', values: 3600+0x10}
      - {series: 'pg_trickle_table_suspended{stream_table="hourly"}', values: 0+0x10}
      - {series: 'pg_trickle_table_in_error{stream_table="broken"}', values: 1+0x10}
      - {series: 'pg_trickle_table_in_error{stream_table="late"}', values: 0+0x10}
      - {series: 'pg_trickle_memory_used_bytes{component="change_buffer"}', values: 90+0x10}
      - {series: 'pg_trickle_memory_limit_bytes{component="change_buffer"}', values: 100+0x10}
      - {series: 'pg_trickle_memory_used_bytes{component="dag_queue"}', values: 70+0x10}
      - {series: 'pg_trickle_memory_limit_bytes{component="dag_queue"}', values: 100+0x10}
      - {series: 'pg_trickle_health_severity{check_name="scheduler_running"}', values: 2+0x10}
      - {series: 'pg_trickle_health_severity{check_name="error_tables"}', values: 2+0x10}
      - {series: 'pg_trickle_health_severity{check_name="recomputed_tables"}', values: 1+0x10}
    promql_expr_test:
      - expr: sum by (alertname, stream_table, component, check_name) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="StreamTableStale", stream_table="late"}', value: 1}
          - {labels: '{alertname="StreamTableFailing", stream_table="broken"}', value: 1}
          - {labels: '{alertname="StreamTableBudgetNearlyUsed", component="change_buffer"}', value: 1}
          - {labels: '{alertname="StreamTableSchedulerDown", check_name="scheduler_running"}', value: 1}
          - {labels: '{alertname="StreamTableKeepsRecomputing", check_name="recomputed_tables"}', value: 1}
