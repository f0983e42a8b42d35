// An IMMEDIATE table's constraints hold for its stored rows only, so the planner must draw no conclusions
// from them. Errors are raised the server's way.
#include "pg_trickle/immediate/paths.hpp"
#include "pg_trickle/pg/compat.hpp"

extern "C" {
#include <optimizer/cost.h>
#include <optimizer/tlist.h>
#include <parser/parse_oper.h>
}

namespace pg_trickle::immediate {
namespace {

// The session's constraint_exclusion, while that is switched off.
std::optional<int> suspended_exclusion;
// What the running planner's result costs beside its nodes. CREATE INDEX and CLUSTER call our hooks without
// the planner, and it is null then.
Cost* extra_cost = nullptr;

// Up to 17, the columns that a primary key determines have left GROUP BY before any hook sees the table.
void group_by_every_column(PlannerInfo* root, Index number) {
  List*& grouping = pg::compat::grouping_of(root);
  if (grouping == NIL || root->parse->groupingSets != NIL) return;
  for (int i = 0; i < list_length(root->parse->targetList); ++i) {
    const TargetEntry* entry = list_nth_node(TargetEntry, root->parse->targetList, i);
    const Var* column = IsA(entry->expr, Var) ? castNode(Var, entry->expr) : nullptr;
    if (entry->ressortgroupref == 0 || column == nullptr || column->varno != static_cast<int>(number) ||
        get_sortgroupref_clause_noerr(entry->ressortgroupref, grouping) != nullptr)
      continue;
    SortGroupClause* key = makeNode(SortGroupClause);
    key->tleSortGroupRef = entry->ressortgroupref;
    get_sort_group_operators(column->vartype, false, false, false, &key->sortop, &key->eqop, nullptr,
                             &key->hashable);
    // An aggregate with its own order needs the groups sorted.
    if (key->sortop == InvalidOid && (!key->hashable || root->numOrderedAggs > 0)) continue;
    // In place, since on 15 the planner already holds the list, for the order to sort by.
    grouping = lappend(grouping, key);
  }
}

// Constraint exclusion reads CHECK and NOT NULL from the table itself, and has only the one switch.
void keep_from_exclusion(const RelOptInfo& rows) {
  if (extra_cost == nullptr) return;
  if (constraint_exclusion == CONSTRAINT_EXCLUSION_ON ||
      (constraint_exclusion == CONSTRAINT_EXCLUSION_PARTITION && rows.reloptkind == RELOPT_OTHER_MEMBER_REL))
    suspended_exclusion = std::exchange(constraint_exclusion, CONSTRAINT_EXCLUSION_OFF);
}

}  // namespace

void forget_constraints(PlannerInfo* root, RelOptInfo* rows) {
  for (int i = 0; i < list_length(rows->indexlist); ++i)
    list_nth_node(IndexOptInfo, rows->indexlist, i)->unique = false;
  Relation table = table_open(planner_rt_fetch(rows->relid, root)->relid, NoLock);
  const bool is_constrained = table->rd_att->constr != nullptr;
  table_close(table, NoLock);
  if (!is_constrained) return;
  pg::compat::forget_not_null(rows);
  group_by_every_column(root, rows->relid);
  keep_from_exclusion(*rows);
}

void charge_plan(Cost cost) {
  if (extra_cost != nullptr) *extra_cost += cost;
}

[[gnu::hot]] PlannedStmt* plan_query(planner_hook_type planner, Query* query, const char* text, int options,
                                     ParamListInfo parameters) {
  // A function that the planner evaluates plans its own queries.
  const std::optional<int> outer_exclusion = std::exchange(suspended_exclusion, std::nullopt);
  Cost extra = 0;
  Cost* const outer_cost = std::exchange(extra_cost, &extra);
  PlannedStmt* plan = nullptr;
  PG_TRY();
  plan = planner(query, text, options, parameters);
  PG_FINALLY();
  if (suspended_exclusion) constraint_exclusion = *suspended_exclusion;
  suspended_exclusion = outer_exclusion;
  extra_cost = outer_cost;
  PG_END_TRY();
  plan->planTree->total_cost += extra;
  return plan;
}

}  // namespace pg_trickle::immediate
