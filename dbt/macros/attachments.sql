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
  {% for constraint in constraints if constraint.type != 'not_null' %}
    {% for definition in adapter.render_raw_model_constraints([dict(constraint, name=none)]) %}
      {% set name = constraint.name or 'dbt_' ~ local_md5(table ~ definition) %}
      {% set mark = 'dbt: ' ~ name ~ ' ' ~ definition %}
      {% do wanted.update({mark: 'alter table ' ~ table ~ ' add constraint ' ~ name ~ ' ' ~ definition
                                 ~ '; comment on constraint ' ~ name ~ ' on ' ~ table ~ ' is ' ~ pg_trickle.literal(mark)}) %}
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


{# Makes the columns' NOT NULL agree with the contract, in one direction: 'set' or 'drop'. #}
{% macro change_nullability(table, direction) %}
  {% if config.get('contract').enforced %}
    {% set statements %}
      select format('alter table %s alter %I {{ direction }} not null', attrelid::regclass, attname)
      from pg_attribute, lateral (select attname = any (array[
          {%- for column in model.columns.values() if 'not_null' in column.constraints | map(attribute='type') %}
          (parse_ident({{ pg_trickle.literal(pg_trickle.quoted_column(column)) }}))[1]{{ ',' if not loop.last }}
          {%- endfor %}]::text[])
        or exists (select from pg_constraint where conrelid = attrelid and contype = 'p' and attnum = any (conkey))) rule(wanted)
      where attrelid = to_regclass({{ pg_trickle.name_of(table) }}) and attnum > 0 and not attisdropped
        and attnotnull <> wanted and wanted = {{ direction == 'set' }}
    {% endset %}
    {% for row in run_query(statements).rows %}
      {% do run_query(row[0]) %}
    {% endfor %}
  {% endif %}
{% endmacro %}


{# This comes before the new query, whose rows may not suit them. Returns whether the model's differ from the table's. #}
{% macro drop_unwanted_attachments(table) %}
  {% set wanted = pg_trickle.wanted_attachments(table) %}
  {% set present = pg_trickle.present_attachments(table) %}
  {% for mark, drop in present.items() if mark not in wanted %}
    {% do run_query(drop) %}
  {% endfor %}
  {% do pg_trickle.change_nullability(table, 'drop') %}
  {{ return(wanted | sort != present | sort) }}
{% endmacro %}


{% macro create_missing_attachments(table) %}
  {% set present = pg_trickle.present_attachments(table) %}
  {% for mark, create in pg_trickle.wanted_attachments(table).items() if mark not in present %}
    {% do run_query(create) %}
  {% endfor %}
  {% do pg_trickle.change_nullability(table, 'set') %}
{% endmacro %}
