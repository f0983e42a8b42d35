// The SQL functions that create, change, refresh and drop stream tables.
#include "pg_trickle/api/ddl/frozen_columns.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/api/lifecycle/new_query.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/consent.hpp"
#include "pg_trickle/refresh/ranges.hpp"
#include "pg_trickle/refresh/row_security.hpp"
#include "pg_trickle/refresh/stages.hpp"
#include "pg_trickle/scheduler/records.hpp"

namespace pg_trickle::api {
namespace {

using catalog::Definition;

enum class IfExists { Fail, Skip, Replace };

// A deployment that restates its queries should not have to wait for a vacuum.
Definition lock_for_altering(const Definition& seen, const std::optional<std::string>& query) {
  require_writable_server();
  require_owner(seen.table);
  if (query && *query != seen.typed_query) lock_for_new_query(seen.table);
  return lock_stream_table(seen.table);
}

Definition lock_for_replacing(Oid table, const std::optional<std::string>& query) {
  if (lock_for_adopting(table)) return {.table = table};
  return lock_for_altering(stream_table(table), query);
}

void protect_frozen_values(const Definition& old, const Definition& wanted, Query* query) {
  const std::vector<OutputColumn> columns = columns_of(query);
  if (columns == columns_of(old.table)) return;
  frozen::catch_up(old);
  refuse_losing_frozen_values(old.frozen_where.empty() ? wanted : old, columns);
}

void change(const Definition& old, const Definition& wanted, Query* query, bool fill) {
  if (!old.rewrite) citus::check_rewrite(wanted, query);
  if (query != nullptr) {
    protect_frozen_values(old, wanted, query);
    query =
        citus::through_partials(PG(get_rel_namespace(old.table)), PG(get_rel_name(old.table)), query, wanted);
  }
  redefine(old, wanted, query, fill);
  citus::settle_partials(old.table);
}

void create_from_arguments(FunctionCallInfo fcinfo, IfExists if_exists) {
  require_writable_server();
  RangeVar* name = pg::parse_name(required_text(fcinfo, 0, "name"));
  const Oid existing = PG(get_relname_relid(name->relname, RangeVarGetCreationNamespace(name)));
  if (existing != InvalidOid && if_exists == IfExists::Skip) {
    return pg::notice(fmt::format("stream table {} already exists, skipping",
                                  pg::relation_name(stream_table(existing).table)));
  }
  const bool replacing = existing != InvalidOid && if_exists == IfExists::Replace;
  const Definition old =
      replacing ? lock_for_replacing(existing, pg::text_argument(fcinfo, 1)) : Definition{};
  Definition wanted = old;
  parse_schedule(pg::text_argument(fcinfo, 2).value_or("calculated"), wanted);
  parse_mode(pg::text_argument(fcinfo, 3).value_or("AUTO"), wanted);
  const bool initialize = PG_ARGISNULL(4) || PG_GETARG_BOOL(4);
  parse_visibility(pg::text_argument(fcinfo, 5).value_or("atomic"), wanted);
  wanted.rewrite = !PG_ARGISNULL(7) && PG_GETARG_BOOL(7);
  wanted.typed_query = required_text(fcinfo, 1, "query");
  Query* query = parse_query(wanted.typed_query);
  if (const auto text = pg::text_argument(fcinfo, 6)) frozen::parse_condition(*text, query, wanted);
  if (replacing && old.query_view == InvalidOid) frozen::check_adoption(wanted);
  if (replacing) return change(old, wanted, query, initialize);
  citus::check_rewrite(wanted, query);
  if (citus::create(name, query, wanted, initialize)) return;
  create(name, citus::through_partials(PG(RangeVarGetCreationNamespace(name)), name->relname, query, wanted),
         wanted);
  citus::settle_partials(wanted.table);
  activate(wanted, initialize);
  refresh::protect_rows(wanted);
  refresh::notice_partitions(*refresh::compile(stream_table(wanted.table)));
}

Definition locked_argument(FunctionCallInfo fcinfo) {
  return lock_stream_table(named_stream_table(fcinfo).table);
}

void set_suspended(FunctionCallInfo fcinfo, bool suspended) {
  const Definition old = locked_argument(fcinfo);
  Definition wanted = old;
  wanted.suspended = suspended;
  change(old, wanted, nullptr, false);
  catalog::announce_definition(old.table);
}

}  // namespace

// A refresh takes its own locks, in an order that cannot deadlock.
void refresh_now(Oid table, const refresh::Request& request) {
  if (refresh::refresh(table, request) == refresh::Outcome::Gone)
    throw pg::Error(ERRCODE_UNDEFINED_TABLE, "the stream table was dropped while its refresh waited");
  // That ends a run of failures, and the scheduler's backing off.
  const auto record = scheduler::find_record({MyDatabaseId, table});
  if (record && record->consecutive_errors > 0) catalog::announce_definition(table);
}

void repair(Oid table) {
  const Definition definition = lock_stream_table(table);
  refresh::accept_authors(definition);
  frozen::catch_up(definition);
  state::State state = state::find_state(table).value_or(state::State{table});
  state.gap = {catalog::Gap::RepairRequested};
  state.layout = 0;
  state::save(state);
  refresh_now(table);
  catalog::announce_definition(table);
}

PG_TRICKLE_FUNCTION(create_stream_table) {
  create_from_arguments(fcinfo, IfExists::Fail);
  return 0;
}

PG_TRICKLE_FUNCTION(create_stream_table_if_not_exists) {
  create_from_arguments(fcinfo, IfExists::Skip);
  return 0;
}

PG_TRICKLE_FUNCTION(create_or_replace_stream_table) {
  create_from_arguments(fcinfo, IfExists::Replace);
  return 0;
}

PG_TRICKLE_FUNCTION(alter_stream_table) {
  const auto text = pg::text_argument(fcinfo, 1);
  const Definition old = lock_for_altering(named_stream_table(fcinfo), text);
  Definition wanted = old;
  int position = 2;
  for (const auto parse : {parse_schedule, parse_mode, parse_status, parse_visibility}) {
    if (const auto value = pg::text_argument(fcinfo, position++)) parse(*value, wanted);
  }
  if (!PG_ARGISNULL(7)) wanted.rewrite = PG_GETARG_BOOL(7);
  Query* query = text ? parse_query(*text) : nullptr;
  wanted.typed_query = text.value_or(old.typed_query);
  if (const auto condition = pg::text_argument(fcinfo, 6))
    frozen::parse_condition(*condition, text ? query : stored_query(old.query_view), wanted);
  change(old, wanted, query, true);
  catalog::announce_definition(old.table);
  return 0;
}

PG_TRICKLE_FUNCTION(drop_stream_table) {
  catalog::require_usable_store();
  const bool cascade = !PG_ARGISNULL(1) && PG_GETARG_BOOL(1);
  const bool if_exists = !PG_ARGISNULL(2) && PG_GETARG_BOOL(2);
  const std::string name = required_text(fcinfo, 0, "name");
  if (if_exists && find_relation(name) == InvalidOid) {
    pg::notice(fmt::format("stream table \"{}\" does not exist, skipping", name));
    return 0;
  }
  pg::execute(fmt::format("DROP TABLE {} {}", pg::relation_name(named_stream_table(fcinfo).table),
                          cascade ? "CASCADE" : "RESTRICT"));
  return 0;
}

PG_TRICKLE_FUNCTION(refresh_stream_table) {
  require_writable_server();
  const Oid table = named_stream_table(fcinfo).table;
  if (!PG(pg::compat::may_maintain(table))) require_owner(table);
  if (citus::refresh(table)) return 0;
  // A role with MAINTAIN need not have the right to read anything.
  immediate::hiding_errors(table, [&] { refresh_now(table); });
  return 0;
}

PG_TRICKLE_FUNCTION(pause_stream_table) {
  set_suspended(fcinfo, true);
  return 0;
}

PG_TRICKLE_FUNCTION(resume_stream_table) {
  set_suspended(fcinfo, false);
  return 0;
}

PG_TRICKLE_FUNCTION(repair_stream_table) {
  const Oid table = locked_argument(fcinfo).table;
  if (!citus::repair(table)) repair(table);
  return 0;
}

PG_TRICKLE_FUNCTION(verify_stream_table) {
  require_writable_server();
  const Oid table = named_stream_table(fcinfo).table;
  require_owner(table);
  if (citus::give_verification(fcinfo, table)) return 0;
  refresh::Difference difference;
  bool unstable = false;
  const auto compare = [&] {
    const auto compiled = refresh::compile(stream_table(table));
    difference = refresh::compare_with_query(*compiled);
    unstable = compiled->analysis.order_dependent ||
               std::ranges::any_of(compiled->plan().stages,
                                   [](const auto& stage) { return stage.always && stage.is_recomputed(); });
  };
  refresh_now(table, {.on_snapshot = compare});
  if (unstable) {
    pg::notice(
        "the query's own result can depend on the order of rows or differ from run to run",
        "A difference need not mean that the stream table is wrong. An estimate, such as a t-digest gives, "
        "can also depend on the order in which rows arrived.",
        "Order aggregates, windows and LIMIT completely, and sum numeric rather than floating-point values.");
  }
  pg::ResultSet(fcinfo).add({Int64GetDatum(difference.missing), Int64GetDatum(difference.extra)});
  return 0;
}

}  // namespace pg_trickle::api
