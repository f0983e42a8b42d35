// Makes every plan read an IMMEDIATE table through the node of scan.hpp.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::immediate {

// For the planner's hooks. They raise errors the server's way.
void on_relation_info(PlannerInfo* root, Oid table, RelOptInfo* rows);
void on_paths(PlannerInfo* root, RelOptInfo* rows, const RangeTblEntry& relation);

}  // namespace pg_trickle::immediate
