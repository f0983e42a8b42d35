// An IMMEDIATE table's constraints hold for its stored rows only, so the planner must draw no conclusions
// from them. Errors are raised the server's way.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::immediate {

void forget_constraints(PlannerInfo* root, RelOptInfo* rows);
// For what a statement pays once, however it is planned.
void charge_plan(Cost cost);

// Calls the planner, and then undoes what forget_constraints() did to its settings.
PlannedStmt* plan_query(planner_hook_type planner, Query* query, const char* text, int options,
                        ParamListInfo parameters);

}  // namespace pg_trickle::immediate
