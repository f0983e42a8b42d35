// The SQL functions that derive frozen rows again, or take them as they are.
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/frozen/definition.hpp"
#include "pg_trickle/frozen/freezing.hpp"
#include "pg_trickle/frozen/ignored.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::api {
namespace {

// Its constants are read in the caller's zone, and the rest is evaluated in the table's.
void require_one_zone(const catalog::Definition& definition, Node* condition) {
  for (const auto& [name, zone] : definition.pinned_settings) {
    if (name != "TimeZone" || catalog::session_has(name, zone) || !PG(contain_mutable_functions(condition)))
      continue;
    throw pg::Error(
        ERRCODE_INVALID_PARAMETER_VALUE,
        "the condition can depend on the time zone, and the stream table has another than this session",
        "It would choose other rows than it does in a query here.",
        fmt::format("Compare a column with quoted times, or first run: SET TimeZone = {}",
                    pg::quote_text(zone)));
  }
}

analyze::Condition chosen_rows(const catalog::Definition& definition, const std::string& text) {
  TupleDesc columns = pg::live_columns(pg::OpenRelation(definition.table, NoLock).get());
  constexpr const char* kHint =
      "Name columns of the stream table, as in: day >= '2024-03-01' AND day < '2024-03-08'";
  Node* tree = nullptr;
  if (const auto error =
          pg::query_error_in([&] { tree = pg::parse_expression(text, pg::columns_by_name(columns)); }))
    throw pg::Error(error->sqlstate(), fmt::format("the condition cannot be read: {}", error->what()), "",
                    kHint);
  if (PG(exprType(tree)) != BOOLOID || pg::contains(tree, [](Node* node, int) { return IsA(node, SubLink); }))
    throw pg::Error(ERRCODE_INVALID_PARAMETER_VALUE,
                    "the condition must be of type boolean, and have no subquery", "", kHint);
  require_one_zone(definition, tree);
  return {tree, columns};
}

catalog::Definition frozen_table_argument(FunctionCallInfo fcinfo) {
  require_writable_server();
  const Oid table = named_stream_table(fcinfo).table;
  require_owner(table);
  lock_against_refreshes(table);
  catalog::Definition definition = stream_table(table);
  if (!definition.frozen_where.empty()) return definition;
  throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                  fmt::format("stream table {} has no frozen_where", pg::relation_name(table)), "",
                  "A refresh keeps all of its rows equal to its query.");
}

}  // namespace

PG_TRICKLE_FUNCTION(recompute_frozen) {
  const catalog::Definition named = frozen_table_argument(fcinfo);
  const Oid table = named.table;
  const analyze::Condition chosen = chosen_rows(named, required_text(fcinfo, 1, "condition"));
  int64 changed = 0;
  bool settled = false;
  const auto recompute = [&] {
    const catalog::Definition definition = stream_table(table);
    const auto compiled = refresh::compile(definition);
    if (!refresh::locate_stages(*compiled))
      throw pg::Error(ERRCODE_LOCK_NOT_AVAILABLE, "a stage of the stream table is locked", "", "Try again.");
    changed = frozen::recompute(*compiled, chosen);
    frozen::settle_ignored_changes(table, chosen);
    const std::string doubted = frozen::doubted_rows(definition);
    settled = !doubted.empty() && frozen::count_where(table, doubted, chosen.text()) == 0;
  };
  refresh::refresh(table, {.on_snapshot = recompute});
  catalog::copy_watermark_to_definition(table);
  if (settled) catalog::forget_doubt(table);
  return Int64GetDatum(changed);
}

PG_TRICKLE_FUNCTION(accept_frozen) {
  const Oid table = frozen_table_argument(fcinfo).table;
  catalog::forget_doubt(table);
  frozen::accept_ignored_changes(table);
  return 0;
}

}  // namespace pg_trickle::api
