// A cached plan outlives a SET, a change of role and a gap, so all that made the alternative right is checked
// again for each execution. The server has checked only the original: the alternative's tables are not even
// locked. Once they are, their versions tell whether the plan still fits them. Whether a fold serves is known
// only to the scans, as they are initialised. If one finds that none does, the statement is ended before it
// has run, and begun again.
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/immediate/scan.hpp"
#include "pg_trickle/matching/permit.hpp"
#include "pg_trickle/matching/plans.hpp"
#include "pg_trickle/matching/stored_query.hpp"
#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/scheduler/read_counts.hpp"

namespace pg_trickle::matching {
namespace {

// The lock lasts until the end of the transaction.
bool try_to_read(Oid relid) {
  return PG(ConditionalLockRelationOid(relid, AccessShareLock) &&
            SearchSysCacheExists1(RELOID, ObjectIdGetDatum(relid)));
}

Obstacle unless_current(const Alternative& alternative) {
  for (int i = 0; i < list_length(alternative.tables); ++i) {
    const auto stored = stored_query_of(list_nth_oid(alternative.tables, i));
    if (stored != nullptr && stored->version == list_nth_int(alternative.versions, i)) continue;
    // The server need not have taken the plan for invalid, since our caches are invalidated more readily.
    PG(ResetPlanCache());
    return {Obstacle::Outdated};
  }
  return {};
}

Obstacle unless_usable(const Alternative& alternative) {
  for (const Oid table : pg::oids(alternative.tables)) {
    if (!try_to_lock(table)) return {Obstacle::Locked};
    if (immediate::reads_stored_rows(table)) return {Obstacle::SwitchedOff};
    if (Obstacle obstacle = permit_of(table)->obstacle_now()) return obstacle;
  }
  for (const RangeTblEntry* entry : pg::items<RangeTblEntry>(alternative.plan->rtable)) {
    if (entry->rtekind == RTE_RELATION && !try_to_read(entry->relid)) return {Obstacle::Locked};
  }
  // The original plan will say so itself.
  for (const Oid function : pg::oids(alternative.functions)) {
    if (Obstacle refused = unless_executable(function)) return refused;
  }
  return unless_current(alternative);
}

}  // namespace

// It is held by an entry of the range table that nothing refers to, in a field that such an entry does not
// use.
void Alternative::attach_to(PlannedStmt* original) const {
  RangeTblEntry* holder = unused_entry();
  holder->values_lists = pg::list_of<void>({plan, tables, versions, functions});
  original->rtable = PG(lappend(original->rtable, holder));
  original->relationOids = PG(list_concat(original->relationOids, plan->relationOids));
  original->invalItems = PG(list_concat(original->invalItems, plan->invalItems));
  original->transientPlan = original->transientPlan || plan->transientPlan;
  original->dependsOnRole = original->dependsOnRole || plan->dependsOnRole;
}

[[gnu::hot]] std::optional<Alternative> Alternative::of(const PlannedStmt* original) {
  const RangeTblEntry* holder =
      original->rtable != NIL ? llast_node(RangeTblEntry, original->rtable) : nullptr;
  if (holder == nullptr || holder->rtekind != RTE_RESULT || holder->values_lists == NIL) return std::nullopt;
  const auto field = [&](int position) {
    return static_cast<List*>(list_nth(holder->values_lists, position));
  };
  return Alternative{linitial_node(PlannedStmt, holder->values_lists), field(1), field(2), field(3)};
}

bool try_to_lock(Oid table) {
  if (!try_to_read(table)) return false;
  // A read that falls back by itself must still find the query that was matched.
  const auto stored = stored_query_of(table);
  return stored != nullptr && try_to_read(stored->views.front()) &&
         std::ranges::all_of(pg::indexes_of(table), try_to_read);
}

Obstacle start_alternative(const Alternative& alternative, ExecutorStart_hook_type start,
                           QueryDesc* statement, int flags) {
  if (pg::settings().rewrite == pg::Never || pg::is_confined() || IsInParallelMode() ||
      (flags & EXEC_FLAG_WITH_NO_DATA) != 0)
    return {Obstacle::SwitchedOff};
  if (IsolationIsSerializable())
    return {Obstacle::NoFold, catalog::Reason{catalog::Reason::Serializable}.summary()};
  if ((flags & EXEC_FLAG_BACKWARD) != 0 && !PG(ExecSupportsBackwardScan(alternative.plan->planTree)))
    return {Obstacle::Cursor};
  PlannedStmt* const original = statement->plannedstmt;
  PG(pg::compat::check_privileges(original));
  if (Obstacle obstacle = unless_usable(alternative)) return obstacle;
  statement->plannedstmt = alternative.plan;
  PG(start(statement, flags));
  for (const Oid table : pg::oids((flags & EXEC_FLAG_EXPLAIN_ONLY) == 0 ? alternative.tables : NIL)) {
    // Later on, the scan could only run the table's query, which may fail where the reader's does not.
    if (permit_of(table)->can_fail) immediate::fold_without_keys(statement->estate, table);
  }
  const std::string why = immediate::why_it_runs_query(statement->estate);
  if (why.empty()) return {};
  PG(standard_ExecutorFinish(statement));
  PG(standard_ExecutorEnd(statement));
  statement->plannedstmt = original;
  return {Obstacle::NoFold, why};
}

[[gnu::hot]] void start_statement(ExecutorStart_hook_type start, QueryDesc* statement, int flags) {
  const std::optional<Alternative> alternative = Alternative::of(statement->plannedstmt);
  const bool has_started = alternative && pg::entry([&] {
                             if (start_alternative(*alternative, start, statement, flags)) return false;
                             if ((flags & EXEC_FLAG_EXPLAIN_ONLY) == 0)
                               std::ranges::for_each(pg::oids(alternative->tables), scheduler::count_rewrite);
                             return true;
                           });
  if (!has_started) start(statement, flags);
}

}  // namespace pg_trickle::matching
