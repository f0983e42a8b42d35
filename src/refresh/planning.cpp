#include "pg_trickle/refresh/planning.hpp"

#include "pg_trickle/delta/builder.hpp"
#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::refresh {
namespace {

bool planning_ours = false;

}  // namespace

OwnStatement::OwnStatement() : outer_(std::exchange(planning_ours, true)) {}

OwnStatement::~OwnStatement() { planning_ours = outer_; }

// Without statistics the planner expects 200 distinct keys among any number of changed rows, and would probe
// a large table with thousands rather than filter them by a small one first.
bool give_statistics(const RangeTblEntry& relation, VariableStatData& facts) {
  if (!planning_ours || relation.rtekind != RTE_CTE ||
      !std::string_view(relation.ctename).starts_with(delta::kChangedRowsPrefix))
    return false;
  facts.isunique = true;
  return true;
}

// A scan of a parent takes in this session's temporary children, whose rows no other session sees.
[[gnu::hot]] void adjust_paths(RelOptInfo* rows, const RangeTblEntry& relation) {
  if (planning_ours && rows->reloptkind == RELOPT_OTHER_MEMBER_REL && relation.rtekind == RTE_RELATION &&
      get_rel_persistence(relation.relid) == RELPERSISTENCE_TEMP) {
    mark_dummy_rel(rows);
  }
}

}  // namespace pg_trickle::refresh
