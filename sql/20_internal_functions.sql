CREATE FUNCTION pgtrickle_store.capture() RETURNS trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_capture';
COMMENT ON FUNCTION pgtrickle_store.capture IS 'Records changes to a source.';

CREATE FUNCTION pgtrickle_store.capture_insert(bigint, tid) RETURNS boolean
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'pg_trickle_capture_insert';
COMMENT ON FUNCTION pgtrickle_store.capture_insert IS 'Records an inserted row before its trigger is queued.';

CREATE FUNCTION pgtrickle_store.guard() RETURNS trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_guard';
COMMENT ON FUNCTION pgtrickle_store.guard IS 'Refuses writes to a stream table, and notices those to its stages.';

CREATE FUNCTION pgtrickle_store.distributed_definition() RETURNS trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_distributed_definition';
COMMENT ON FUNCTION pgtrickle_store.distributed_definition IS
  'Carries the definition of a distributed stream table to its shards, in its arguments.';

CREATE FUNCTION pgtrickle_store.after_ddl() RETURNS event_trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_after_ddl';
COMMENT ON FUNCTION pgtrickle_store.after_ddl IS 'Keeps stream tables in step with DDL.';

CREATE FUNCTION pgtrickle_store.after_drop() RETURNS event_trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'pg_trickle_after_drop';
COMMENT ON FUNCTION pgtrickle_store.after_drop IS 'Drops the stream tables whose query was dropped.';

CREATE EVENT TRIGGER pg_trickle_after_ddl ON ddl_command_end
  WHEN TAG IN ('ALTER TABLE', 'CREATE VIEW', 'CREATE TRIGGER', 'CREATE PUBLICATION', 'ALTER PUBLICATION',
               'ALTER EXTENSION', 'GRANT', 'REVOKE')
  EXECUTE FUNCTION pgtrickle_store.after_ddl();
CREATE EVENT TRIGGER pg_trickle_after_drop ON sql_drop EXECUTE FUNCTION pgtrickle_store.after_drop();
ALTER EVENT TRIGGER pg_trickle_after_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER pg_trickle_after_drop ENABLE ALWAYS;

CREATE FUNCTION pgtrickle_store.may_see_stored_rows(oid) RETURNS boolean
  LANGUAGE c STABLE PARALLEL RESTRICTED STRICT AS 'MODULE_PATHNAME', 'pg_trickle_may_see_stored_rows';
COMMENT ON FUNCTION pgtrickle_store.may_see_stored_rows IS 'Whether pg_stats may show the current role this table.';

CREATE FUNCTION pgtrickle_store.row_hash(VARIADIC "any") RETURNS bigint
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_row_hash';
COMMENT ON FUNCTION pgtrickle_store.row_hash IS 'A hash of the bytes of its arguments.';

CREATE FUNCTION pgtrickle_store.key_hash(VARIADIC "any") RETURNS bigint
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_key_hash';
COMMENT ON FUNCTION pgtrickle_store.key_hash IS 'A hash that is equal for equal grouping keys.';

CREATE FUNCTION pgtrickle_store.image(VARIADIC "any") RETURNS text
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_image';
COMMENT ON FUNCTION pgtrickle_store.image IS 'The bytes of its arguments.';

CREATE FUNCTION pgtrickle_store.add_counts(bigint[], bigint[]) RETURNS bigint[]
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_add_counts';
COMMENT ON FUNCTION pgtrickle_store.add_counts IS 'Adds two lists of counts.';

CREATE FUNCTION pgtrickle_store.count_scale(bigint[], numeric, integer) RETURNS bigint[]
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_count_scale';
COMMENT ON FUNCTION pgtrickle_store.count_scale IS 'The transition function of scale_counts.';

CREATE FUNCTION pgtrickle_store.keep_first(anyelement, anyelement) RETURNS anyelement
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_keep_first';
COMMENT ON FUNCTION pgtrickle_store.keep_first IS 'The transition function of any_value.';

CREATE AGGREGATE pgtrickle_store.scale_counts(numeric, integer)
  (SFUNC = pgtrickle_store.count_scale, STYPE = bigint[], SSPACE = 64, INITCOND = '{}');
COMMENT ON AGGREGATE pgtrickle_store.scale_counts(numeric, integer) IS 'Counts weighted values by scale.';

CREATE AGGREGATE pgtrickle_store.any_value(anyelement) (SFUNC = pgtrickle_store.keep_first, STYPE = anyelement);
COMMENT ON AGGREGATE pgtrickle_store.any_value(anyelement) IS 'One of the values that are not null.';

CREATE FUNCTION pgtrickle_store.hash_stored_text(text, internal) RETURNS internal
  LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_hash_text';
COMMENT ON FUNCTION pgtrickle_store.hash_stored_text IS 'The key under which hashed_text_ops files a value.';

CREATE FUNCTION pgtrickle_store.hash_sought_text(text, internal, smallint, internal, internal) RETURNS internal
  LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_hash_text';
COMMENT ON FUNCTION pgtrickle_store.hash_sought_text IS 'The key under which hashed_text_ops looks for a value.';

CREATE FUNCTION pgtrickle_store.text_may_match(internal, smallint, text, integer, internal, internal, internal)
  RETURNS "char" LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_text_may_match';
COMMENT ON FUNCTION pgtrickle_store.text_may_match IS 'Whether hashed_text_ops has found a candidate.';

CREATE OPERATOR CLASS pgtrickle_store.hashed_text_ops FOR TYPE text USING gin AS
  OPERATOR 1 =, STORAGE integer,
  FUNCTION 2 pgtrickle_store.hash_stored_text,
  FUNCTION 3 pgtrickle_store.hash_sought_text,
  FUNCTION 6 pgtrickle_store.text_may_match;

CREATE FUNCTION pgtrickle_store.accumulate_moments(internal, integer, integer, float8, float8) RETURNS internal
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_accumulate_moments';
COMMENT ON FUNCTION pgtrickle_store.accumulate_moments IS 'The transition function of moments.';

CREATE FUNCTION pgtrickle_store.finish_moments(internal) RETURNS bytea
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_finish_moments';
COMMENT ON FUNCTION pgtrickle_store.finish_moments IS 'The final function of moments.';

CREATE AGGREGATE pgtrickle_store.moments(integer, integer, float8, float8)
  (SFUNC = pgtrickle_store.accumulate_moments, STYPE = internal, SSPACE = 400,
   FINALFUNC = pgtrickle_store.finish_moments, PARALLEL = SAFE);
COMMENT ON AGGREGATE pgtrickle_store.moments(integer, integer, float8, float8) IS
  'Exact sums of the powers and products of weighted floats.';

CREATE FUNCTION pgtrickle_store.accumulate_sum_moments(internal, integer, bytea) RETURNS internal
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_accumulate_sum_moments';
COMMENT ON FUNCTION pgtrickle_store.accumulate_sum_moments IS 'The transition function of sum_moments.';

CREATE AGGREGATE pgtrickle_store.sum_moments(integer, bytea)
  (SFUNC = pgtrickle_store.accumulate_sum_moments, STYPE = internal, SSPACE = 400,
   FINALFUNC = pgtrickle_store.finish_moments, PARALLEL = SAFE);
COMMENT ON AGGREGATE pgtrickle_store.sum_moments(integer, bytea) IS 'Adds up weighted results of moments.';

CREATE FUNCTION pgtrickle_store.add_moments(bytea, bytea) RETURNS bytea
  LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'pg_trickle_add_moments';
COMMENT ON FUNCTION pgtrickle_store.add_moments IS 'Adds two results of moments.';

CREATE FUNCTION pgtrickle_store.statistic(text, bytea) RETURNS float8
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_statistic';
COMMENT ON FUNCTION pgtrickle_store.statistic IS 'The named aggregate, from a result of moments.';

CREATE TYPE pgtrickle_store.aggregate_state;

CREATE FUNCTION pgtrickle_store.aggregate_state_in(cstring) RETURNS pgtrickle_store.aggregate_state
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_aggregate_state_in';
COMMENT ON FUNCTION pgtrickle_store.aggregate_state_in IS 'Gives a state that no aggregate accepts.';

CREATE FUNCTION pgtrickle_store.aggregate_state_out(pgtrickle_store.aggregate_state) RETURNS cstring
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_aggregate_state_out';
COMMENT ON FUNCTION pgtrickle_store.aggregate_state_out IS 'Shows any state as empty text.';

CREATE TYPE pgtrickle_store.aggregate_state
  (INPUT = pgtrickle_store.aggregate_state_in, OUTPUT = pgtrickle_store.aggregate_state_out, STORAGE = extended);
COMMENT ON TYPE pgtrickle_store.aggregate_state IS 'The state of an aggregate that has a combine function.';
GRANT USAGE ON TYPE pgtrickle_store.aggregate_state TO PUBLIC;

CREATE FUNCTION pgtrickle_store.add_row_to_state(internal, integer, VARIADIC "any") RETURNS internal
  LANGUAGE c IMMUTABLE AS 'MODULE_PATHNAME', 'pg_trickle_add_row_to_state';
COMMENT ON FUNCTION pgtrickle_store.add_row_to_state IS 'The transition function of state_of.';

CREATE FUNCTION pgtrickle_store.add_state_to_state(internal, integer, pgtrickle_store.aggregate_state, VARIADIC "any")
  RETURNS internal LANGUAGE c IMMUTABLE AS 'MODULE_PATHNAME', 'pg_trickle_add_state_to_state';
COMMENT ON FUNCTION pgtrickle_store.add_state_to_state IS 'The transition function of sum_states.';

CREATE FUNCTION pgtrickle_store.store_state(internal) RETURNS pgtrickle_store.aggregate_state
  LANGUAGE c IMMUTABLE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_store_state';
COMMENT ON FUNCTION pgtrickle_store.store_state IS 'The final function of state_of and sum_states.';

CREATE AGGREGATE pgtrickle_store.state_of(integer, VARIADIC "any")
  (SFUNC = pgtrickle_store.add_row_to_state, STYPE = internal, FINALFUNC = pgtrickle_store.store_state,
   FINALFUNC_MODIFY = SHAREABLE);
COMMENT ON AGGREGATE pgtrickle_store.state_of(integer, VARIADIC "any") IS
  'The state of the named aggregate over weighted rows.';

CREATE AGGREGATE pgtrickle_store.sum_states(integer, pgtrickle_store.aggregate_state, VARIADIC "any")
  (SFUNC = pgtrickle_store.add_state_to_state, STYPE = internal, FINALFUNC = pgtrickle_store.store_state,
   FINALFUNC_MODIFY = SHAREABLE);
COMMENT ON AGGREGATE pgtrickle_store.sum_states(integer, pgtrickle_store.aggregate_state, VARIADIC "any") IS
  'Combines weighted states of the named aggregate.';

CREATE FUNCTION pgtrickle_store.combine_states(pgtrickle_store.aggregate_state, pgtrickle_store.aggregate_state,
                                               VARIADIC "any") RETURNS pgtrickle_store.aggregate_state
  LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'pg_trickle_combine_states';
COMMENT ON FUNCTION pgtrickle_store.combine_states IS 'Combines two states of the named aggregate.';

CREATE FUNCTION pgtrickle_store.result_of(pgtrickle_store.aggregate_state, anyelement, VARIADIC "any")
  RETURNS anyelement LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'pg_trickle_result_of';
COMMENT ON FUNCTION pgtrickle_store.result_of IS 'The result of the named aggregate, from its state.';

CREATE FUNCTION pgtrickle_store.times(interval, integer) RETURNS interval
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_times';
COMMENT ON FUNCTION pgtrickle_store.times IS 'An exact multiple of an interval.';

CREATE FUNCTION pgtrickle_store.watched_time(text) RETURNS text
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_watched_time';
COMMENT ON FUNCTION pgtrickle_store.watched_time IS 'Notices text such as "today" on its way to a cast in a function.';

CREATE FUNCTION pgtrickle_store.fixed_time(text) RETURNS text
  LANGUAGE c IMMUTABLE PARALLEL SAFE STRICT AS 'MODULE_PATHNAME', 'pg_trickle_fixed_time';
COMMENT ON FUNCTION pgtrickle_store.fixed_time IS 'Refuses text such as "today", which names no fixed time.';

CREATE FUNCTION pgtrickle_store.defining_query(oid) RETURNS text
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'pg_trickle_defining_query';
COMMENT ON FUNCTION pgtrickle_store.defining_query IS 'Prints a stream table''s query, even while it is being replaced.';

-- Writers and owners call these, whatever the default privileges say.
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgtrickle_store TO PUBLIC;
