{% materialization stream_table, adapter='postgres' %}
  {% set table = this.incorporate(type='table') %}
  {# dbt's cache does not know that a cascade from a source takes the table, and the views above it. #}
  {% if load_cached_relation(table) and not pg_trickle.exists(table) %}
    {% do adapter.cache_dropped(table) %}
  {% endif %}
  {% set existing = load_cached_relation(table) %}
  {% set backup = make_backup_relation(table, existing.type if existing else 'table') %}
  {% do drop_relation_if_exists(load_cached_relation(backup)) %}

  {{ run_hooks(pre_hooks, inside_transaction=False) }}
  {{ run_hooks(pre_hooks, inside_transaction=True) }}
  {% call statement('begin') %}{{ config.get('sql_header') or '' }} savepoint unchanged{% endcall %}

  {% set query = sql %}
  {% if config.get('contract').enforced %}
    {% do get_assert_columns_equivalent(sql) %}
    {% set query = get_select_subquery(sql) %}
  {% endif %}

  {% set before = pg_trickle.definition_of(table) %}
  {% set replacing = existing and not before and not pg_trickle.awaits_definition(table) %}
  {% if replacing %}
    {% do adapter.rename_relation(existing, backup) %}
  {% endif %}

  {% set dependants = pg_trickle.dependants_of(table) %}
  {% set new_attachments = pg_trickle.drop_unwanted_attachments(table) %}
  {% call statement('main') %}{{ pg_trickle.define_sql(table, query) }}{% endcall %}

  {% set after = pg_trickle.definition_of(table) %}
  {% set full_refresh = should_full_refresh() %}
  {% set reconfigured = before and not full_refresh and (new_attachments or before.properties != after.properties) %}
  {% set on_change = config.get('on_configuration_change') %}
  {% set finding = "Configuration changes were identified and `on_configuration_change` was set to" %}

  {% if reconfigured and on_change == 'fail' %}
    {% do exceptions.raise_fail_fast_error(finding ~ " `fail` for `" ~ table ~ "`") %}
  {% elif reconfigured and on_change == 'continue' %}
    {% do run_query('rollback to savepoint unchanged') %}
    {% do exceptions.warn(finding ~ " `continue` for `" ~ table ~ "`") %}
    {% do store_raw_result(name='main', message='skip ' ~ table, code='skip', rows_affected='-1') %}
  {% else %}
    {% if reconfigured %}
      {% do log('Applying ALTER to: ' ~ table) %}
    {% endif %}
    {% if existing and (full_refresh or not before or before.query != after.query) %}
      {% do log('Applying REPLACE to: ' ~ table) %}
    {% endif %}
    {% if before %}
      {% do run_query(pg_trickle.refresh_sql(table, full_refresh)) %}
    {% endif %}
    {% do pg_trickle.create_missing_attachments(table) %}
    {% do apply_grants(table, config.get('grants'), should_revoke=true) %}
    {% do persist_docs(table, model) %}
    {% set outcome = 'CREATE' if not before else 'ALTER' if before != after or reconfigured else 'REFRESH' %}
    {% do store_raw_result(name='main', message=outcome ~ ' STREAM TABLE', code=outcome, rows_affected='-1') %}
  {% endif %}

  {{ run_hooks(post_hooks, inside_transaction=True) }}
  {% do adapter.commit() %}
  {% do pg_trickle.account_for(dependants) %}
  {% if replacing %}
    {% do adapter.drop_relation(backup) %}
  {% endif %}
  {{ run_hooks(post_hooks, inside_transaction=False) }}
  {{ return({'relations': [table]}) }}
{% endmaterialization %}
