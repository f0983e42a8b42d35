{# Fails if the model is further behind its sources than max_staleness, is failing, or is no stream table. #}
{% test freshness(model, max_staleness) %}
  select coalesce(status, 'not a stream table') as status, staleness_seconds
  from (select to_regclass({{ pg_trickle.name_of(model) }})::oid as relid) model
  left join pgtrickle.pg_stat_stream_tables using (relid)
  where status = 'ERROR'
     or (staleness_seconds <= extract(epoch from {{ pg_trickle.literal(max_staleness) }}::interval)) is not true
{% endtest %}
