// A statement that stream tables can answer has two plans. The server is given the original, which it caches,
// locks and checks as ever. The other travels within it, and takes its place as the statement starts, if all
// is well then.
#pragma once

#include "pg_trickle/matching/obstacle.hpp"
#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::matching {

// For the planner's and the executor's hooks. They raise errors the server's way.
PlannedStmt* plan_statement(planner_hook_type planner, Query* query, const char* text, int options,
                            ParamListInfo parameters);
void start_statement(ExecutorStart_hook_type start, QueryDesc* statement, int flags);

// Why the last statement that some table matched got no alternative.
Obstacle latest_planning_obstacle();

// Nodes only, since the server copies plans.
struct Alternative {
  PlannedStmt* plan;
  List* tables;     // OIDs
  List* versions;   // integers, as in StoredQuery
  List* functions;  // the OIDs of those that the original calls

  void attach_to(PlannedStmt* original) const;
  static std::optional<Alternative> of(const PlannedStmt* original);
};

// The alternative has started unless there is an obstacle, and otherwise nothing has.
Obstacle start_alternative(const Alternative& alternative, ExecutorStart_hook_type start,
                           QueryDesc* statement, int flags);
// Locks the table and its indexes, unless that would mean waiting.
bool try_to_lock(Oid table);

}  // namespace pg_trickle::matching
