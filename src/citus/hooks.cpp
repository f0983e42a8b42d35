// The hooks that only a server with Citus needs. They raise errors the server's way.
#include "cluster.hpp"
#include "ddl.hpp"
#include "own_writes.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/scheduler/scheduler.hpp"
#include "replacement.hpp"
#include "shards.hpp"

namespace pg_trickle::citus {
namespace {

// Our other hooks, so none is null.
ExecutorStart_hook_type inner_start = nullptr;
ProcessUtility_hook_type inner_utility = nullptr;
object_access_hook_type inner_access = nullptr;
set_rel_pathlist_hook_type inner_paths = nullptr;

void start_statement(QueryDesc* query, int flags) {
  if ((flags & EXEC_FLAG_EXPLAIN_ONLY) == 0 && !IsInParallelMode())
    pg::entry([&] { require_own_writes(*query->plannedstmt); });
  inner_start(query, flags);
}

void run_utility(PlannedStmt* statement, const char* text, bool read_only, ProcessUtilityContext context,
                 ParamListInfo parameters, QueryEnvironment* environment, DestReceiver* receiver,
                 QueryCompletion* completion) {
  if (!is_of_interest(statement->utilityStmt))
    return inner_utility(statement, text, read_only, context, parameters, environment, receiver, completion);
  pg::entry([&] {
    around_ddl(statement->utilityStmt, [&](Node* chosen) {
      PlannedStmt planned = *statement;
      planned.utilityStmt = chosen;
      PG(inner_utility(&planned, text, read_only, context, parameters, environment, receiver, completion));
    });
  });
}

void access_object(ObjectAccessType access, Oid catalog, Oid object, int column, void* argument) {
  inner_access(access, catalog, object, column, argument);
  if (access == OAT_FUNCTION_EXECUTE) pg::entry([&] { before_call(object); });
}

// Not the planner's own hook, which Citus goes round for a shard on the node that a query is sent to.
void choose_paths(PlannerInfo* root, RelOptInfo* rows, Index index, RangeTblEntry* relation) {
  inner_paths(root, rows, index, relation);
  read_by_query(root, rows, *relation);
}

void end_transaction(XactEvent event, void* /*argument*/) {
  if (event == XACT_EVENT_PRE_COMMIT) pg::entry(before_commit);
}

}  // namespace

// Citus insists on being loaded first, so it has been by now.
void install() {
  if (!pg::entry(is_loaded)) return;
  inner_start = std::exchange(ExecutorStart_hook, start_statement);
  inner_utility = std::exchange(ProcessUtility_hook, run_utility);
  inner_access = std::exchange(object_access_hook, access_object);
  inner_paths = std::exchange(set_rel_pathlist_hook, choose_paths);
  RegisterXactCallback(end_transaction, nullptr);
  // What we make in the store is this node's alone, and may be made for a shard.
  pg::internal_ddl_settings() = {{"citus.enable_ddl_propagation", "off"},
                                 {"citus.enable_manual_changes_to_shards", "on"}};
  scheduler::adoption() = {shards_awaiting_adoption, adopt_if_placed};
}

}  // namespace pg_trickle::citus
