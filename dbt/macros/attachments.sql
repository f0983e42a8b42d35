{# The model's indexes, and the constraints of its contract. The table outlives a run, so each one is marked with a comment
   that gives its definition: a later run drops those that the model no longer has, and leaves the unmarked ones alone. #}

{% macro quoted_column(column) %}
  {{ return(adapter.quote(column.name) if column.get('quote') else column.name) }}
{% endmacro %}


{# From each mark to the statements that make its object. #}
{% macro wanted_attachments(table) %}
  {% set wanted = {} %}
  {% for raw_index in config.get('indexes') or [] %}
    {% set index = adapter.parse_index(raw_index) %}
    {% set method = 'using ' ~ (index.type or 'btree') ~ ' (' ~ index.columns | join(', ') ~ ')' %}
    {% set kind = 'unique index' if index.unique else 'index' %}
    {% set mark = 'dbt: ' ~ kind ~ ' ' ~ method %}
    {% set name = adapter.quote(index.render(table)) %}
    {% do wanted.update({mark: 'create ' ~ kind ~ ' ' ~ name ~ ' on ' ~ table ~ ' ' ~ method ~ '; comment on index '
                               ~ table.include(database=false, identifier=false) ~ '.' ~ name ~ ' is ' ~ pg_trickle.literal(mark)}) %}
  {% endfor %}
  {% if not config.get('contract').enforced %}
    {{ return(wanted) }}
  {% endif %}

  {% set constraints = model.constraints | list %}
  {% for column in model.columns.values() %}
    {% for constraint in column.constraints %}
      {% do constraints.append(dict(constraint, columns=[pg_trickle.quoted_column(column)])) %}
    {% endfor %}
  {% endfor %}
  {% for constraint in constraints %}
    {# NOT NULL can bear no mark, so a check stands beside it. #}
    {% set required = constraint.columns if constraint.type == 'not_null' else [] %}
    {% set rule = {'type': 'check', 'expression': 'num_nulls(' ~ required | join(', ') ~ ') = 0'} if required else constraint %}
    {% for definition in adapter.render_raw_model_constraints([dict(rule, name=none)]) %}
      {% set name = constraint.name or 'dbt_' ~ local_md5(table ~ definition) %}
      {% set mark = 'dbt: ' ~ ('not null ' if required else '') ~ name ~ ' ' ~ definition %}
      {% set create %}
        alter table {{ table }} {% for column in required %} alter {{ column }} set not null, {% endfor %}
          add constraint {{ name }} {{ definition }};
        comment on constraint {{ name }} on {{ table }} is {{ pg_trickle.literal(mark) }}
      {% endset %}
      {% do wanted.update({mark: create}) %}
    {% endfor %}
  {% endfor %}
  {{ return(wanted) }}
{% endmacro %}


{# From each mark to the statement that drops its object. #}
{% macro present_attachments(table) %}
  {% set present %}
    select * from (
      select obj_description(indexrelid, 'pg_class') as mark, format('drop index %s', indexrelid::regclass)
      from pg_index where indrelid = to_regclass({{ pg_trickle.name_of(table) }})
      union all
      select obj_description(oid, 'pg_constraint'), format('alter table %s drop constraint %I', conrelid::regclass, conname)
      from pg_constraint where conrelid = to_regclass({{ pg_trickle.name_of(table) }})) attachments
    where starts_with(mark, 'dbt: ')
  {% endset %}
  {{ return(dict(run_query(present).rows | map('list'))) }}
{% endmacro %}


{# The columns that are NOT NULL for a primary key, or for the contract. They stay so when the constraint goes. #}
{% macro required_columns(table) %}
  {% set required %}
    select distinct quote_ident(attname)
    from pg_constraint join pg_attribute on attrelid = conrelid and attnum = any (conkey)
    where conrelid = to_regclass({{ pg_trickle.name_of(table) }})
      and (contype = 'p' or starts_with(obj_description(pg_constraint.oid, 'pg_constraint'), 'dbt: not null '))
  {% endset %}
  {{ return(run_query(required).rows | map('first') | list) }}
{% endmacro %}


{# This comes before the new query, whose rows may not suit them. Returns whether the model's differ from the table's. #}
{% macro drop_unwanted_attachments(table) %}
  {% set wanted = pg_trickle.wanted_attachments(table) %}
  {% set present = pg_trickle.present_attachments(table) %}
  {% set required = pg_trickle.required_columns(table) %}
  {% for mark, drop in present.items() if mark not in wanted %}
    {% do run_query(drop) %}
  {% endfor %}
  {% for column in required | reject('in', pg_trickle.required_columns(table)) %}
    {% do run_query('alter table ' ~ table ~ ' alter ' ~ column ~ ' drop not null') %}
  {% endfor %}
  {{ return(wanted | sort != present | sort) }}
{% endmacro %}


{% macro create_missing_attachments(table) %}
  {% set present = pg_trickle.present_attachments(table) %}
  {% for mark, create in pg_trickle.wanted_attachments(table).items() if mark not in present %}
    {% do run_query(create) %}
  {% endfor %}
{% endmacro %}
