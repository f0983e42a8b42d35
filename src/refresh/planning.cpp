#include "pg_trickle/refresh/planning.hpp"

#include "pg_trickle/delta/stage_sql.hpp"
#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::refresh {
namespace {

bool planning_ours = false;
get_relation_stats_hook_type next_statistics_hook = nullptr;
set_rel_pathlist_hook_type next_paths_hook = nullptr;

// Without statistics the planner expects 200 distinct keys among any number of changed rows, and would probe
// a large table with thousands rather than filter them by a small one first.
bool on_column_statistics(PlannerInfo* root, RangeTblEntry* relation, AttrNumber column,
                          VariableStatData* facts) {
  if (planning_ours && relation->rtekind == RTE_CTE &&
      std::string_view(relation->ctename).starts_with(delta::kChangedRowsPrefix)) {
    facts->isunique = true;
    return true;
  }
  return next_statistics_hook != nullptr && next_statistics_hook(root, relation, column, facts);
}

// A scan of a parent takes in this session's temporary children, whose rows no other session sees.
[[gnu::hot]] void on_paths(PlannerInfo* root, RelOptInfo* rows, Index index, RangeTblEntry* relation) {
  if (next_paths_hook != nullptr) next_paths_hook(root, rows, index, relation);
  if (planning_ours && rows->reloptkind == RELOPT_OTHER_MEMBER_REL && relation->rtekind == RTE_RELATION &&
      get_rel_persistence(relation->relid) == RELPERSISTENCE_TEMP)
    mark_dummy_rel(rows);
}

}  // namespace

OwnStatement::OwnStatement() : outer_(std::exchange(planning_ours, true)) {}

OwnStatement::~OwnStatement() { planning_ours = outer_; }

void inform_planner() {
  next_statistics_hook = std::exchange(get_relation_stats_hook, on_column_statistics);
  next_paths_hook = std::exchange(set_rel_pathlist_hook, on_paths);
}

}  // namespace pg_trickle::refresh
