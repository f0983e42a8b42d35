#include "pg_trickle/matching/explain.hpp"

#include "pg_trickle/matching/attempt.hpp"
#include "pg_trickle/matching/permit.hpp"
#include "pg_trickle/matching/plans.hpp"
#include "pg_trickle/matching/search.hpp"
#include "pg_trickle/pg/settings.hpp"

namespace pg_trickle::matching {
namespace {

Obstacle obstacle_to(Oid table, Query* statement) {
  Obstacle obstacle{Obstacle::NotEnabled};
  const Obstacle failure = attempt([&] {
    const auto stored = stored_query_of(table);
    if (stored == nullptr) return;
    obstacle = only_reads(statement) ? Search(statement, false).best_for(*stored).obstacle
                                     : Obstacle{Obstacle::Writes};
  });
  return failure ? failure : obstacle ? obstacle : permit_of(table)->obstacle_to(statement);
}

// It is started, so that its scans fold, but not run. They cannot fold for a parameter that has no value.
Obstacle obstacle_at_start(const Alternative& alternative, PlannedStmt* plan, const std::string& text,
                           bool has_parameters) {
  QueryDesc* trial = PG(CreateQueryDesc(plan, text.c_str(), GetActiveSnapshot(), InvalidSnapshot,
                                        None_Receiver, nullptr, nullptr, 0));
  Obstacle obstacle = start_alternative(alternative, standard_ExecutorStart, trial,
                                        has_parameters ? EXEC_FLAG_EXPLAIN_ONLY : 0);
  if (!obstacle) {
    PG(standard_ExecutorFinish(trial));
    PG(standard_ExecutorEnd(trial));
  }
  PG(FreeQueryDesc(trial));
  return obstacle;
}

}  // namespace

std::vector<Verdict> verdicts(Query* statement) {
  std::set<Oid> tables;
  for (const Oid source : tables_in(statement)) tables.merge(catalog::readers_through_views(source));
  std::vector<Verdict> found;
  found.reserve(tables.size());
  for (const Oid table : tables) found.push_back({table, obstacle_to(table, statement)});
  return found;
}

std::vector<Verdict> outcomes(Query* statement, const std::string& text) {
  Query* copy = pg::copy(statement);
  PlannedStmt* plan = PG(pg_plan_query(copy, text.c_str(), CURSOR_OPT_PARALLEL_OK, nullptr));
  PG(pg::compat::check_privileges(plan));
  const bool has_parameters = pg::contains(pg::node(statement), [](Node* node, int) {
    return IsA(node, Param) && castNode(Param, node)->paramkind == PARAM_EXTERN;
  });
  const auto alternative = Alternative::of(plan);
  const Obstacle at_planning = latest_planning_obstacle();
  const Obstacle at_start =
      alternative ? obstacle_at_start(*alternative, plan, text, has_parameters) : Obstacle{};
  std::vector<Verdict> found = verdicts(statement);
  for (auto& [table, obstacle] : found) {
    if (!obstacle) obstacle = permit_of(table)->obstacle_now();
    if (obstacle) continue;
    if (pg::settings().rewrite == pg::Never) {
      obstacle = {Obstacle::SwitchedOff};
    } else if (!try_to_lock(table)) {
      obstacle = {Obstacle::Locked};
    } else if (!alternative) {
      obstacle = at_planning ? at_planning : Obstacle{Obstacle::Cost};
    } else {
      obstacle = list_member_oid(alternative->tables, table) ? at_start : Obstacle{Obstacle::AnotherTable};
    }
  }
  return found;
}

Oid answering_table(Query* statement) {
  for (const Verdict& verdict : verdicts(statement)) {
    const auto stored = verdict.obstacle ? nullptr : stored_query_of(verdict.table);
    if (stored != nullptr &&
        tables_in(Search(statement, false).rewritten({stored}).statement) == std::set{verdict.table})
      return verdict.table;
  }
  return InvalidOid;
}

}  // namespace pg_trickle::matching
