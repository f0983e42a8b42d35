#include "pg_trickle/refresh/estimates.hpp"

#include "pg_trickle/delta/stage_sql.hpp"
#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::refresh {
namespace {

get_relation_stats_hook_type next_statistics_hook = nullptr;

// Without statistics the planner expects 200 distinct keys among any number of changed rows, and would probe
// a large table with thousands rather than filter them by a small one first.
bool on_column_statistics(PlannerInfo* root, RangeTblEntry* relation, AttrNumber column,
                          VariableStatData* facts) {
  if (relation->rtekind == RTE_CTE &&
      std::string_view(relation->ctename).starts_with(delta::kChangedRowsPrefix)) {
    facts->isunique = true;
    return true;
  }
  return next_statistics_hook != nullptr && next_statistics_hook(root, relation, column, facts);
}

}  // namespace

void inform_planner() { next_statistics_hook = std::exchange(get_relation_stats_hook, on_column_statistics); }

}  // namespace pg_trickle::refresh
