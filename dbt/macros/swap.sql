{# dbt rebuilds a table or a view beside the old one, swaps their names, and drops the old one with CASCADE. That would
   take every stream table above it. dbt's adapter prefers a package's drop_relation to its own, so here they are first
   turned to the new relation. #}
{% macro drop_relation(relation) %}
  {% set dependants = pg_trickle.dependants_of(relation) if adapter.type() == 'postgres' else [] %}
  {% set suffix = '__dbt_backup' %}
  {% if relation.identifier.endswith(suffix) and dependants | selectattr('is_stream_table') | list %}
    {% do run_query(pg_trickle.follow_swap_sql(relation, suffix)) %}
  {% endif %}
  {% do adapter.dispatch('drop_relation', 'dbt')(relation) %}
  {% do pg_trickle.account_for(dependants) %}
{% endmacro %}


{# Each column that a view or a stream table reads. The view that holds a stream table's query is left out. #}
{% macro readers_sql() %}
  select refobjid as source, refobjsubid as source_column,
         coalesce(holder.relid, ev_class) as reader, holder.relid is not null as is_stream_table
  from pg_depend join pg_rewrite on classid = 'pg_rewrite'::regclass and pg_rewrite.oid = objid
  left join (select objid as view, refobjid as relid from pg_depend join pg_class on pg_class.oid = objid
             where classid = 'pg_class'::regclass and refclassid = 'pg_class'::regclass and deptype in ('a', 'i')
               and relnamespace = to_regnamespace('pgtrickle_store')) holder on holder.view = ev_class
  where refclassid = 'pg_class'::regclass and refobjid not in (ev_class, coalesce(holder.relid, 0))
{% endmacro %}


{# What a cascade from the relation would reach. #}
{% macro dependants_of(relation) %}
  {% set dependants %}
    with recursive readers as ({{ pg_trickle.readers_sql() }}),
    above as (select reader, is_stream_table from readers where source = to_regclass({{ pg_trickle.name_of(relation) }})
              union
              select readers.reader, readers.is_stream_table from readers join above on readers.source = above.reader)
    select json_agg(json_build_object('schema', nspname, 'identifier', relname, 'is_stream_table', is_stream_table, 'type',
                      case relkind when 'v' then 'view' when 'm' then 'materialized_view' else 'table' end))::text
    from above join pg_class on pg_class.oid = reader join pg_namespace on pg_namespace.oid = relnamespace
    where nspname <> 'pgtrickle_store'
  {% endset %}
  {{ return(fromjson(run_query(dependants).rows[0][0] or '[]')) }}
{% endmacro %}


{# dbt's cache follows cascades by itself, but knows neither that a stream table reads its sources nor what we saved.
   Nor does dbt say what a cascade took. #}
{% macro account_for(dependants) %}
  {% set relations = [] %}
  {% for dependant in dependants %}
    {% set relation = api.Relation.create(target.database, dependant.schema, dependant.identifier, dependant.type) %}
    {% do relations.append(relation) %}
    {% do adapter.cache_dropped(relation) %}
    {% if dependant.is_stream_table and not pg_trickle.is_stream_table(relation) %}
      {% do log(relation ~ ' is no stream table until its model runs again, since a cascade took its query', info=true) %}
    {% endif %}
  {% endfor %}
  {% for relation in relations if pg_trickle.exists(relation) %}
    {% do adapter.cache_added(relation) %}
  {% endfor %}
{% endmacro %}


{# Gives the stream tables that read the old relation, and the views through which they do, their queries again. The server
   prints those while the old relation has its name back, in a sub-transaction that is then undone. A query that fails on
   the new relation is left to the cascade, and its own model makes the table again. To fail here would leave the old relation,
   which every later run drops before it builds another: the model could never be mended. Only what may pass is raised. #}
{% macro follow_swap_sql(backup, suffix) %}
  {% set body %}
    declare
      old regclass := to_regclass({{ pg_trickle.name_of(backup) }});
      new regclass;
      new_name name;
      statements text[];
      statement text;
    begin
      -- Two threads may each have swapped a source of one stream table.
      perform pg_advisory_xact_lock(hashtext('pg_trickle.follow_swap'));
      -- dbt cuts a long name to make room for the suffix. Of several that fit, ours was made last.
      select successor.oid, successor.relname into new, new_name
      from pg_class backup join pg_class successor using (relnamespace)
      where backup.oid = old and successor.oid <> old and successor.relkind in ('r', 'p', 'v', 'm')
        and left(successor.relname, {{ backup.relation_max_name_length() - suffix | length }}) || '{{ suffix }}' = backup.relname
      order by age(successor.xmin) limit 1;
      if new is null then return; end if;

      begin
        execute format('alter table %s rename to %I', new, 'dbt_' || new::oid);
        execute format('alter table %s rename to %I', old, new_name);
        with recursive readers as ({{ pg_trickle.readers_sql() }}),
        needed as (select source, reader from readers where is_stream_table
                   union
                   select readers.source, readers.reader from readers join needed on readers.reader = needed.source)
        select array_agg(case relkind
                 when 'v' then format('create or replace view %s %s as %s', reader::regclass,
                                      'with (' || array_to_string(reloptions, ', ') || ')', pg_get_viewdef(reader))
                 else format('select pgtrickle.alter_stream_table(%L, %L)', reader::regclass, defining_query) end)
        into statements
        from needed join pg_class on pg_class.oid = reader left join pgtrickle.pgt_stream_tables on pgt_relid = reader
        where source = old and relkind <> 'm';
        raise sqlstate 'UNDO0';
      exception when sqlstate 'UNDO0' then
      end;

      foreach statement in array coalesce(statements, '{}') loop
        begin
          execute statement;
        exception
          when transaction_rollback or lock_not_available or insufficient_resources or system_error or internal_error then raise;
          when others then
        end;
      end loop;
    end
  {% endset %}
  do {{ pg_trickle.literal(body) }}
{% endmacro %}
