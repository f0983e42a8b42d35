// Loads the library, and installs every hook that it has.
#include "pg_trickle/analyze/immutability.hpp"
#include "pg_trickle/api/ddl/statements.hpp"
#include "pg_trickle/capture/position.hpp"
#include "pg_trickle/capture/writer.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/immediate/paths.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/matching/plans.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/function_safety.hpp"
#include "pg_trickle/pg/meter.hpp"
#include "pg_trickle/pg/plpgsql.hpp"
#include "pg_trickle/pg/session.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/refresh/planning.hpp"
#include "pg_trickle/refresh/progress.hpp"
#include "pg_trickle/refresh/row_security.hpp"
#include "pg_trickle/scheduler/scheduler.hpp"

extern "C" {
#include <optimizer/plancat.h>
}

// On 15 the server's macro does not export its function.
#pragma GCC visibility push(default)
extern "C" {
PG_MODULE_MAGIC;
}
#pragma GCC visibility pop

namespace pg_trickle {
namespace {

// Every statement of the application passes through these, so each has an early exit, and all are marked hot:
// the linker then keeps them in one page. They raise errors the server's way.

ExecutorStart_hook_type next_start = nullptr;
ExecutorFinish_hook_type next_finish = nullptr;
ProcessUtility_hook_type next_utility = nullptr;
object_access_hook_type next_access = nullptr;
get_relation_stats_hook_type next_statistics = nullptr;
get_relation_info_hook_type next_relation = nullptr;
set_rel_pathlist_hook_type next_paths = nullptr;
set_join_pathlist_hook_type next_join = nullptr;
planner_hook_type next_planner = nullptr;
needs_fmgr_hook_type next_lookup = nullptr;
fmgr_hook_type next_call = nullptr;

[[gnu::hot]] void on_executor_start(QueryDesc* query, int flags) {
  matching::start_statement(next_start != nullptr ? next_start : standard_ExecutorStart, query, flags);
  if (query->estate->es_opened_result_relations != NIL) capture::begin_writes(query);
  pg::Meter::watch(*query);
  if (!pg::running_functions().empty())
    pg::entry([&] { refresh::RowSecurityCheck::observe(*query->plannedstmt); });
}

[[gnu::hot]] void on_executor_finish(QueryDesc* query) {
  (next_finish != nullptr ? next_finish : standard_ExecutorFinish)(query);
  if (query->estate->es_opened_result_relations != NIL) capture::end_writes(query);
}

[[gnu::hot]] void on_utility(PlannedStmt* statement, const char* text, bool read_only,
                             ProcessUtilityContext context, ParamListInfo parameters,
                             QueryEnvironment* environment, DestReceiver* receiver,
                             QueryCompletion* completion) {
  auto run = [&](Node* utility) {
    PlannedStmt* planned = statement;
    if (utility != statement->utilityStmt) {
      planned = static_cast<PlannedStmt*>(copyObjectImpl(statement));
      planned->utilityStmt = utility;
    }
    (next_utility != nullptr ? next_utility : standard_ProcessUtility)(
        planned, text, read_only, context, parameters, environment, receiver, completion);
  };
  if (IsA(statement->utilityStmt, TransactionStmt)) return run(statement->utilityStmt);
  auto follow = [&](Node* chosen) {
    api::around_utility(
        chosen, completion, [](Node* utility, void* body) { (*static_cast<decltype(run)*>(body))(utility); },
        &run);
  };
  immediate::around_utility(
      statement->utilityStmt,
      [](Node* utility, void* body) { (*static_cast<decltype(follow)*>(body))(utility); }, &follow);
}

[[gnu::hot]] void on_object_access(ObjectAccessType access, Oid catalog, Oid object, int column,
                                   void* argument) {
  if (next_access != nullptr) next_access(access, catalog, object, column, argument);
  if (access == OAT_FUNCTION_EXECUTE) return pg::before_function_lookup(object);
  if (access != OAT_NAMESPACE_SEARCH) api::on_object_access(access, catalog, object, column, argument);
}

[[gnu::hot]] bool on_function_lookup(Oid function) {
  return pg::entry([&] { return pg::must_watch(function); }) ||
         (next_lookup != nullptr && next_lookup(function));
}

[[gnu::hot]] void on_function_call(FmgrHookEventType event, FmgrInfo* function, Datum* state) {
  if (next_call != nullptr) next_call(event, function, state);
  pg::entry([&] {
    if (event != FHET_START) return pg::leave_function(*function, event == FHET_ABORT);
    const bool was_used = pg::has_been_used(function->fn_oid);
    pg::enter_function(*function);
    if (pg::is_confined()) analyze::observe_call(function->fn_oid, was_used);
  });
}

[[gnu::hot]] bool on_statistics(PlannerInfo* root, RangeTblEntry* relation, AttrNumber column,
                                VariableStatData* facts) {
  return ((relation->rtekind == RTE_CTE || relation->rtekind == RTE_NAMEDTUPLESTORE) &&
          refresh::give_statistics(*relation, column, *facts)) ||
         immediate::is_veiled(*relation) ||
         (next_statistics != nullptr && next_statistics(root, relation, column, facts));
}

[[gnu::hot]] void on_relation_info(PlannerInfo* root, Oid table, bool is_parent, RelOptInfo* rows) {
  if (next_relation != nullptr) next_relation(root, table, is_parent, rows);
  immediate::on_relation_info(root, table, rows);
}

[[gnu::hot]] PlannedStmt* plan_as_written(Query* query, const char* text, int options,
                                          ParamListInfo parameters) {
  return immediate::plan_query(next_planner != nullptr ? next_planner : standard_planner, query, text,
                               options, parameters);
}

[[gnu::hot]] PlannedStmt* on_planner(Query* query, const char* text, int options, ParamListInfo parameters) {
  if (!pg::running_functions().empty()) pg::entry([&] { analyze::observe_statement(query, text); });
  if (pg::is_confined()) pg::entry([&] { pg::refuse_session_user(query); });
  // A dump turns row security off.
  if (!row_security && query->commandType == CMD_INSERT) pg::entry([&] { api::admit_padded_rows(query); });
  return matching::plan_statement(plan_as_written, refresh::prepare_for_planning(query), text, options,
                                  parameters);
}

[[gnu::hot]] void on_paths(PlannerInfo* root, RelOptInfo* rows, Index index, RangeTblEntry* relation) {
  if (next_paths != nullptr) next_paths(root, rows, index, relation);
  refresh::adjust_paths(root, rows, *relation);
  immediate::on_paths(root, rows, *relation);
}

[[gnu::hot]] void on_join_paths(PlannerInfo* root, RelOptInfo* rows, RelOptInfo* outer, RelOptInfo* inner,
                                JoinType type, JoinPathExtraData* join) {
  if (next_join != nullptr) next_join(root, rows, outer, inner, type, join);
  refresh::adjust_join(root, rows, outer, inner, type, *join);
}

[[gnu::hot]] void on_transaction_event(XactEvent event, void* argument) {
  capture::on_transaction_end(event, argument);
  if (event == XACT_EVENT_PARALLEL_COMMIT || event == XACT_EVENT_PARALLEL_ABORT)
    scheduler::account_for_parallel_worker();
}

}  // namespace
}  // namespace pg_trickle

// Without preloading there is no scheduler, but capture goes on, so that writes succeed and none is lost.
PG_TRICKLE_EXPORT void _PG_init() {  // NOLINT(bugprone-reserved-identifier,readability-identifier-naming)
  using namespace pg_trickle;
  pg::define_settings();
  pg::Watch::register_callbacks();
  pg::watch_plpgsql(analyze::observe_time);
  next_start = std::exchange(ExecutorStart_hook, on_executor_start);
  next_finish = std::exchange(ExecutorFinish_hook, on_executor_finish);
  next_utility = std::exchange(ProcessUtility_hook, on_utility);
  next_access = std::exchange(object_access_hook, on_object_access);
  next_statistics = std::exchange(get_relation_stats_hook, on_statistics);
  next_relation = std::exchange(get_relation_info_hook, on_relation_info);
  next_planner = std::exchange(planner_hook, on_planner);
  next_paths = std::exchange(set_rel_pathlist_hook, on_paths);
  next_join = std::exchange(set_join_pathlist_hook, on_join_paths);
  next_lookup = std::exchange(needs_fmgr_hook, on_function_lookup);
  next_call = std::exchange(fmgr_hook, on_function_call);
  if (!process_shared_preload_libraries_in_progress) return;
  RegisterXactCallback(on_transaction_event, nullptr);
  RegisterSubXactCallback(capture::on_subtransaction_end, nullptr);
  pg::reserve_gauges();
  capture::reserve_last_writers();
  refresh::reserve_progress_reports();
  scheduler::install();
  citus::install();
  api::watch_for_hypertables();
}
