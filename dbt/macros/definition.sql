{% macro literal(text) -%}
  '{{ text | string | replace("'", "''") }}'
{%- endmacro %}


{% macro name_of(relation) -%}
  {{ pg_trickle.literal(relation.include(database=false)) }}
{%- endmacro %}


{% macro exists(relation) %}
  {{ return(run_query('select to_regclass(' ~ pg_trickle.name_of(relation) ~ ') is not null').rows[0][0]) }}
{% endmacro %}


{# The query and the properties of a stream table, as the server prints them. Nothing for any other relation. #}
{% macro definition_of(table) %}
  {% set rows = run_query(
      "select defining_query, array[schedule, refresh_mode, frozen_where, rewrite::text]::text
       from pgtrickle.pgt_stream_tables where pgt_relid = to_regclass(" ~ pg_trickle.name_of(table) ~ ")").rows %}
  {{ return({'query': rows[0][0], 'properties': rows[0][1]} if rows else none) }}
{% endmacro %}


{# Unlike definition_of, this does not wait for another thread that is changing the query. #}
{% macro is_stream_table(relation) %}
  {{ return(run_query('select 1 from pgtrickle.pgt_stream_tables where pgt_relid = to_regclass('
                      ~ pg_trickle.name_of(relation) ~ ')').rows | length > 0) }}
{% endmacro %}


{# A cascade or a partial dump leaves a plain table with our guards on it. It may hold frozen rows. #}
{% macro awaits_definition(table) %}
  {{ return(run_query(
      "select 1 from pg_trigger join pg_proc on pg_proc.oid = tgfoid
       where tgrelid = to_regclass(" ~ pg_trickle.name_of(table) ~ ")
         and not tgisinternal and pronamespace = 'pgtrickle_store'::regnamespace").rows | length > 0) }}
{% endmacro %}


{# The relations of the project's models that a cascade can reach. #}
{% macro models_sql() -%}
  array[
    {%- for node in graph.nodes.values()
        if node.config.materialized in ('view', 'materialized_view', 'stream_table') and node.relation_name %}
    to_regclass({{ pg_trickle.literal(node.relation_name) }}){{ ',' if not loop.last }}
    {%- endfor %}]::oid[]
{%- endmacro %}


{# If the new columns are refused, the project's views of the table are dropped, and its stream tables that read a column
   which goes. Their own models make them again. No model could bring frozen rows back, so a table that may have any stays. #}
{% macro define_sql(table, query) %}
  {% set define -%}
    perform pgtrickle.create_or_replace_stream_table({{ pg_trickle.name_of(table) }}, query
      {%- for property in ['schedule', 'refresh_mode', 'rewrite'] if config.get(property) is not none %},
      {{ property }} => {{ pg_trickle.literal(config.get(property)) }}
      {%- endfor %},
      frozen_where => {{ pg_trickle.literal(config.get('frozen_where') or '') }});
  {%- endset %}
  {% set body %}
    declare
      query text := {{ pg_trickle.literal(query) }};
      new_columns name[];
      drops text[];
      statement text;
    begin
      begin
        {{ define }}
        return;
      exception when dependent_objects_still_exist or feature_not_supported then
      end;

      begin
        execute 'create temporary view dbt_new_columns as ' || query;
        new_columns := array(select attname from pg_attribute where attrelid = 'pg_temp.dbt_new_columns'::regclass);
        drop view pg_temp.dbt_new_columns;
      exception when others then
        -- The second call says what is wrong with the query.
      end;
      select array_agg(distinct format('drop %s if exists %s cascade',
               case relkind when 'v' then 'view' when 'm' then 'materialized view' else 'table' end, reader::regclass))
      into drops
      from ({{ pg_trickle.readers_sql() }}) readers join pg_class on pg_class.oid = reader
      left join pg_attribute on attrelid = source and attnum = source_column
      where source = to_regclass({{ pg_trickle.name_of(table) }}) and reader = any ({{ pg_trickle.models_sql() }})
        and (not is_stream_table or attname <> all (new_columns)
             and reader in (select pgt_relid from pgtrickle.pgt_stream_tables where frozen_where is null));
      foreach statement in array coalesce(drops, '{}') loop
        execute statement;
      end loop;
      {{ define }}
    end
  {% endset %}
  do {{ pg_trickle.literal(body) }}
{% endmacro %}


{# A table that this transaction has rebuilt is current. It may also be locked, and its readers would wait for a second pass. #}
{% macro refresh_sql(table, rebuild) %}
  select pgtrickle.{{ 'repair' if rebuild else 'refresh' }}_stream_table({{ pg_trickle.name_of(table) }})
  where not exists (select from pgtrickle.get_refresh_history({{ pg_trickle.name_of(table) }}, 1)
                    where action = 'REINITIALIZE' and status = 'COMPLETED' and start_time >= now())
{% endmacro %}
