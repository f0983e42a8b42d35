#include <limits>

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/matching/attempt.hpp"
#include "pg_trickle/matching/permit.hpp"
#include "pg_trickle/matching/plans.hpp"
#include "pg_trickle/matching/screen.hpp"
#include "pg_trickle/matching/search.hpp"
#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/settings.hpp"

namespace pg_trickle::matching {
namespace {

// What finding out whether a table is current costs, which is about as much as scanning a thousand rows.
constexpr Cost kCostOfStarting = 25;
// Each is planned in full.
constexpr size_t kMaxVariants = 3;

Obstacle& planning_obstacle() {
  static auto* latest = new Obstacle;
  return *latest;
}

using Tables = std::vector<std::shared_ptr<const StoredQuery>>;

// Those that may answer, the most promising first. A cached plan outlasts a SET, so a table that the
// session's settings rule out is kept unless there is another.
Tables ranked(const std::vector<Oid>& tables, Query* statement) {
  std::multimap<std::tuple<int64, bool, float>, Oid> ranks;
  for (const Oid table : tables) {
    const auto stored = stored_query_of(table);
    const pg::CatalogRow<FormData_pg_class> row(RELOID, table);
    if (stored == nullptr || !row) continue;
    ranks.emplace(std::tuple(-std::ssize(stored->sources),
                             !pg::is_aggregated(*stored->forms.back().level.query), row->reltuples),
                  table);
  }
  // No query has use for more.
  constexpr size_t kMaxTables = 16;
  Tables now;
  Tables later;
  for (const auto& [rank, table] : ranks) {
    const auto permit = permit_of(table);
    if (permit->obstacle_to(statement) || !try_to_lock(table)) continue;
    // Under the lock, so that its version is that of what we plan for.
    if (auto stored = stored_query_of(table))
      (permit->obstacle_now() ? later : now).push_back(std::move(stored));
    if (now.size() == kMaxTables) break;
  }
  return now.empty() ? later : now;
}

List* functions_in(Query* statement) {
  List* functions = NIL;
  pg::walk(pg::node(statement), [&](Node* node, int) {
    if (IsA(node, Var) || IsA(node, Const) || IsA(node, List) || IsA(node, TargetEntry)) return true;
    for (const Oid function : analyze::functions_called_by(node))
      functions = PG(list_append_unique_oid(functions, function));
    return true;
  });
  return functions;
}

using Planning = std::function<PlannedStmt*(Query*)>;

// The cheapest of a few variants, each of which does without the first table of the one before.
void find_alternative(Query* statement, Tables tables, bool is_cursor, const Planning& plan, Cost limit,
                      std::optional<Alternative>& best) {
  const Search search(statement, is_cursor);
  for (size_t variant = 0; variant < kMaxVariants && !tables.empty(); ++variant) {
    const Search::Rewritten rewritten = search.rewritten(tables);
    if (rewritten.tables.empty()) return;
    Alternative found{plan(rewritten.statement), NIL, NIL, NIL};
    for (const auto& table : tables) {
      if (std::ranges::count(rewritten.tables, table->table) == 0) continue;
      found.tables = PG(lappend_oid(found.tables, table->table));
      found.versions = PG(lappend_int(found.versions, table->version));
      for (const Oid view : table->views)
        found.plan->relationOids = PG(lappend_oid(found.plan->relationOids, view));
    }
    if (found.plan->planTree->total_cost < limit) {
      limit = found.plan->planTree->total_cost;
      found.functions = best ? best->functions : functions_in(statement);
      best = found;
    }
    std::erase_if(tables, [&](const auto& table) { return table->table == rewritten.tables.front(); });
  }
}

PlannedStmt* plan_both(planner_hook_type planner, Query* query, const char* text, int options,
                       ParamListInfo parameters, const std::vector<Oid>& tables) {
  Query* statement = pg::copy(query);
  PlannedStmt* original = PG(planner(query, text, options, parameters));
  const Cost limit = pg::settings().rewrite == pg::Always ? std::numeric_limits<Cost>::infinity()
                                                          : original->planTree->total_cost - kCostOfStarting;
  planning_obstacle() = {Obstacle::Cost};
  if (limit <= 0 || !only_reads(statement)) return original;
  // One that may not answer now may after a change of its owner.
  for (const Oid table : tables) original->relationOids = PG(lappend_oid(original->relationOids, table));
  const bool is_cursor = (options & CURSOR_OPT_FAST_PLAN) != 0;
  // A cursor that does not say so can go backwards if its plan can.
  if (is_cursor && (options & CURSOR_OPT_NO_SCROLL) == 0 && PG(ExecSupportsBackwardScan(original->planTree)))
    options |= CURSOR_OPT_SCROLL;
  const Planning plan = [&](Query* rewritten) { return PG(planner(rewritten, text, options, parameters)); };
  std::optional<Alternative> best;
  const Obstacle failure =
      attempt([&] { find_alternative(statement, ranked(tables, statement), is_cursor, plan, limit, best); });
  planning_obstacle() = failure ? failure : Obstacle{Obstacle::Cost};
  if (failure || !best) return original;
  pg::compat::waive_privileges(best->plan);
  best->plan->queryId = original->queryId;
  best->plan->stmt_location = original->stmt_location;
  best->plan->stmt_len = original->stmt_len;
  best->plan->canSetTag = original->canSetTag;
  best->attach_to(original);
  return original;
}

}  // namespace

Obstacle latest_planning_obstacle() { return planning_obstacle(); }

// Our own statements must read what they name, or a table would be refreshed from itself.
[[gnu::hot]] PlannedStmt* plan_statement(planner_hook_type planner, Query* query, const char* text,
                                         int options, ParamListInfo parameters) {
  if (query->commandType != CMD_SELECT || query->rowMarks != NIL || pg::settings().rewrite == pg::Never ||
      pg::is_confined() || IsInParallelMode() || !reads_source(query))
    return planner(query, text, options, parameters);
  PlannedStmt* plan = pg::entry([&] {
    const std::vector<Oid> tables = tables_worth_trying(query);
    return tables.empty() ? nullptr : plan_both(planner, query, text, options, parameters, tables);
  });
  return plan != nullptr ? plan : planner(query, text, options, parameters);
}

}  // namespace pg_trickle::matching
