{% macro literal(text) -%}
  '{{ text | string | replace("'", "''") }}'
{%- endmacro %}


{% macro name_of(relation) -%}
  {{ pg_trickle.literal(relation.include(database=false)) }}
{%- endmacro %}


{# The query and the properties of a stream table, as the server prints them. Nothing for any other relation. #}
{% macro definition_of(table) %}
  {% set rows = run_query(
      "select defining_query, array[schedule, refresh_mode, frozen_where, rewrite::text]::text
       from pgtrickle.pgt_stream_tables where pgt_relid = to_regclass(" ~ pg_trickle.name_of(table) ~ ")").rows %}
  {{ return({'query': rows[0][0], 'properties': rows[0][1]} if rows else none) }}
{% endmacro %}


{# A cascade or a partial dump leaves a plain table with our guards on it. It may hold frozen rows. #}
{% macro awaits_definition(table) %}
  {{ return(run_query(
      "select 1 from pg_trigger join pg_proc on pg_proc.oid = tgfoid
       where tgrelid = to_regclass(" ~ pg_trickle.name_of(table) ~ ")
         and not tgisinternal and pronamespace = 'pgtrickle_store'::regnamespace").rows | length > 0) }}
{% endmacro %}


{# The project's views are dropped only if they stand in the way of new columns. Their own models make them again. #}
{% macro define_sql(table, query) %}
  {% set define -%}
    perform pgtrickle.create_or_replace_stream_table({{ pg_trickle.name_of(table) }}, {{ pg_trickle.literal(query) }}
      {%- for property in ['schedule', 'refresh_mode', 'rewrite'] if config.get(property) is not none %},
      {{ property }} => {{ pg_trickle.literal(config.get(property)) }}
      {%- endfor %},
      frozen_where => {{ pg_trickle.literal(config.get('frozen_where') or '') }});
  {%- endset %}
  {% set body %}
    declare
      attempt int;
      dependant record;
    begin
      for attempt in 1 .. 2 loop
        begin
          {{ define }}
          return;
        exception when dependent_objects_still_exist or feature_not_supported then
          if attempt = 2 then raise; end if;
        end;
        for dependant in
          select distinct ev_class::regclass::text as name, relkind
          from pg_depend join pg_rewrite on classid = 'pg_rewrite'::regclass and pg_rewrite.oid = objid
          join pg_class on pg_class.oid = ev_class
          where refobjid = to_regclass({{ pg_trickle.name_of(table) }}) and relkind in ('v', 'm') and ev_class in (null
            {%- for node in graph.nodes.values() if node.config.materialized in ('view', 'materialized_view') and node.relation_name %},
            to_regclass({{ pg_trickle.literal(node.relation_name) }})
            {%- endfor %})
        loop
          execute format('drop %s view if exists %s cascade', case dependant.relkind when 'm' then 'materialized' end, dependant.name);
        end loop;
      end loop;
    end
  {% endset %}
  do {{ pg_trickle.literal(body) }}
{% endmacro %}


{% macro refresh_sql(table, rebuild) %}
  {% if rebuild %}
    select pgtrickle.repair_stream_table({{ pg_trickle.name_of(table) }})
    {# A new query has rebuilt it already. #}
    where not exists (select from pgtrickle.get_refresh_history({{ pg_trickle.name_of(table) }}, 1)
                      where action = 'REINITIALIZE' and status = 'COMPLETED' and start_time >= now())
  {% else %}
    select pgtrickle.refresh_stream_table({{ pg_trickle.name_of(table) }})
  {% endif %}
{% endmacro %}
