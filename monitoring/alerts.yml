# Prometheus alert rules for the metrics of queries.yml.
groups:
  - name: pg_trickle
    rules:
      # Load may stretch a schedule to eight times its length, so only more than that is a fault.
      - alert: StreamTableStale
        expr: >
          pg_trickle_table_staleness_seconds > 10 * pg_trickle_table_target_lag_seconds
          and pg_trickle_table_staleness_seconds > 30
          and pg_trickle_table_suspended == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream_table }} is behind; stale_reason in pgtrickle.pgt_status() says why"
      - alert: StreamTableFailing
        expr: pg_trickle_table_in_error == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stream_table }} cannot refresh; see last_error in pgtrickle.pgt_status()"
      - alert: StreamTableKeepsRecomputing
        expr: pg_trickle_health_severity{check_name="recomputed_tables"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "a stream table does without deltas; pgtrickle.health_check() names it, the cause and the cure"
      - alert: StreamTableBudgetNearlyUsed
        expr: pg_trickle_memory_used_bytes / pg_trickle_memory_limit_bytes >= 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} is near its share of pg_trickle.memory_budget_mb"
      - alert: StreamTableSchedulerDown
        expr: pg_trickle_health_severity{check_name="scheduler_running"} == 2
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "nothing is being refreshed; see pgtrickle.health_check()"
