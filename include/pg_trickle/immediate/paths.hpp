// Makes every plan read an IMMEDIATE table through the node of scan.hpp. Errors are raised the server's way.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::immediate {

// For the planner's hooks.
void on_relation_info(PlannerInfo* root, Oid table, RelOptInfo* rows);
void on_paths(PlannerInfo* root, RelOptInfo* rows, const RangeTblEntry& relation);

void forget_constraints(PlannerInfo* root, RelOptInfo* rows);
// For what a statement pays once, however it is planned.
void charge_plan(Cost cost);

// Calls the planner, and then undoes what forget_constraints() did to its settings.
PlannedStmt* plan_query(planner_hook_type planner, Query* query, const char* text, int options,
                        ParamListInfo parameters);

// Gives a scan of pg_statistic a condition that leaves out the tables whose stored rows the role may not see.
void hide_statistics(PlannerInfo* root, RelOptInfo* rows);

// For an entry that the reader's statement did not name, and on which it needs no privilege.
void mark_as_stand_in(RangeTblEntry& table);
// Whether it is such an entry, and the role may not see all that lies behind it. The planner then gets no
// statistics of it, and EXPLAIN does not count the rows that it holds back. Either would give away their
// values.
bool is_veiled(const RangeTblEntry& table);

}  // namespace pg_trickle::immediate
