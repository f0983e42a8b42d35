#include "pg_trickle/refresh/trust.hpp"

#include "pg_trickle/analyze/immutability.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/refresh/idle_uses.hpp"
#include "pg_trickle/state/dependencies.hpp"

extern "C" {
#include <catalog/pg_subscription_rel.h>
#include <optimizer/plancat.h>
}

namespace pg_trickle::refresh {
namespace {

using catalog::Gap;

double estimated_rows(capture::SourceId source) {
  double total = 0;
  for (const Oid member : capture::member_tables(source, NoLock)) {
    // Only those that were never counted are worth a lock of their own.
    if (!pg::holds_lock(member, AccessShareLock)) {
      const pg::CatalogRow<FormData_pg_class> known(RELOID, member);
      total += known ? std::max(known->reltuples, 0.0F) : 0;
      if (!known || known->reltuples > 0 || !PG(ConditionalLockRelationOid(member, AccessShareLock)))
        continue;
    }
    const pg::OpenRelation table(member, AccessShareLock);
    BlockNumber pages = 0;
    double rows = 0;
    double all_visible = 0;
    PG(estimate_rel_size(table.get(), nullptr, &pages, &rows, &all_visible));
    // Dead rows of the change itself swell the estimate from pages.
    total += table->rd_rel->reltuples > 0 && table->rd_tableam != nullptr
                 ? std::min<double>(rows, table->rd_rel->reltuples)
                 : std::max(rows, 0.0);
  }
  return std::max(total, 1.0);
}

}  // namespace

std::optional<Gap> find_gap(const Compiled& compiled, const State& state) {
  const std::string false_immutable = analyze::find_false_immutable(*compiled.dependencies);
  if (state.frontier && state.owner != compiled.owner) return Gap{Gap::OwnerChanged};
  // A new plan is the effect of a redefinition, if there was one.
  if (state.gap && state.gap->cause != Gap::PlanChanged) return state.gap;
  if (!state.frontier) return Gap{Gap::NoState};
  if (auto gap = find_changed_dependency(state, *compiled.dependencies, &compiled.analysis.implicit))
    return gap;
  if (state.gap) return state.gap;
  if (!false_immutable.empty()) return Gap{Gap::FalseImmutable, false_immutable};
  if (state.storage != compiled.storage) return Gap{Gap::StageReplaced};
  if (lost_unlogged_rows(state)) return Gap{Gap::Crash};
  return std::nullopt;
}

bool has_changes_in_flight(Oid table) {
  return PG(DatumGetInt32(DirectFunctionCall1(pg_trigger_depth, 0)) > 0 && AfterTriggerPendingOnRel(table));
}

bool is_subscribed(Oid table) {
  // The server's cache of lists would do, but it is searched from end to end, and gets one for each table.
  bool any = false;
  pg::scan(
      SubscriptionRelRelationId, SubscriptionRelSrrelidSrsubidIndexId, {table}, nullptr,
      [&](Relation, HeapTuple) { any = true; }, 1);
  return any;
}

std::vector<Oid> write_targets(capture::SourceId source) {
  std::vector<Oid> tables = capture::member_tables(source, NoLock);
  if (!PG(get_rel_relispartition(source.relid))) return tables;
  for (const Oid ancestor : pg::oids(PG(get_partition_ancestors(source.relid)))) tables.push_back(ancestor);
  return tables;
}

bool is_being_written(Oid table, int idle_uses) {
  return pg::holds_lock(table, RowExclusiveLock, RowExclusiveLock) &&
         pg::OpenRelation(table, NoLock)->rd_refcnt > 1 + idle_uses + count_idle_uses(table);
}

double changed_share(capture::SourceId source, int64 changes) {
  return changes < kSmallChange ? 0 : static_cast<double>(changes) / estimated_rows(source);
}

}  // namespace pg_trickle::refresh
