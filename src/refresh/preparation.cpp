#include "pg_trickle/refresh/preparation.hpp"

#include "pg_trickle/capture/start.hpp"
#include "pg_trickle/changes/change_source.hpp"
#include "pg_trickle/delta/lineage.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::refresh {
namespace {

// How long a refresh waits for the writers that may not have heard of a new capture. It then rebuilds anyway.
constexpr int kWriterPatienceMs = 1000;

void lock_sources(const Compiled& compiled, bool will_recompute) {
  for (int number = 0; const capture::SourceId source : compiled.analysis.sources) {
    const bool scanned = will_recompute || delta::deltas_scan(compiled.plan(), number++);
    const auto partitions = compiled.dependencies->partitions_of(source.relid, source.only);
    if (!partitions) continue;
    // Parents first, as DDL does.
    for (const Oid table : capture::member_tables(source, NoLock)) {
      if (scanned || partitions->branches.contains(table)) PG(LockRelationOid(table, AccessShareLock));
      if (!scanned && partitions->branches.size() == 1) break;
    }
  }
}

// A capture that is valid before the snapshot is taken makes this rebuild the last.
void prepare_captures(const Compiled& compiled) {
  std::vector<capture::SourceId> awaited;
  for (const auto& [source, columns] : compiled.needs) {
    const auto capture = capture::find_settled_capture(source);
    if (capture::is_started(capture, columns) && capture->is_valid(columns)) continue;
    if (!maintenance::start_under_own_locks(source, columns)) awaited.push_back(source);
  }
  capture::validate_after_writers(awaited, kWriterPatienceMs);
}

}  // namespace

std::set<capture::SourceId> prepare_refresh(Compiled& compiled, State& state) {
  const bool is_old_snapshot = IsolationUsesXactSnapshot();
  std::set<capture::SourceId> unwatched;
  for (const auto& [source, columns] : compiled.needs) {
    // No committed frontier keeps the buffer for us yet, and an old snapshot may already have lost some.
    const bool is_new = !state.frontier || !state.needs.contains(source);
    // A paused table's capture could be stopped, and its buffer emptied, while we read it.
    if (is_new || compiled.definition.suspended) pg::lock(pg::Lock::Retention, source.relid, ShareLock);
    // A table that was rewritten after a snapshot was taken looks empty to it. A second refresh under that
    // snapshot is no wiser.
    if (is_old_snapshot && (is_new || state.recorded != compiled.dependencies->digest() ||
                            has_other_partitions(compiled, source) ||
                            (state.gap && state.data_timestamp == GetCurrentTransactionStartTimestamp())))
      unwatched.insert(source);
  }
  reconcile(compiled, state);
  lock_sources(compiled, state.gap || !state.frontier || is_old_snapshot);
  // An older snapshot could gain nothing by it.
  if (!is_old_snapshot && !compiled.definition.suspended) prepare_captures(compiled);
  return unwatched;
}

bool has_other_partitions(const Compiled& compiled, capture::SourceId source) {
  const auto partitions = compiled.dependencies->partitions_of(source.relid, source.only);
  return partitions && !changes::are_remembered(compiled.definition.table, source.relid, *partitions);
}

bool holds_all_partitions(const Compiled& compiled) {
  return std::ranges::all_of(compiled.dependencies->partitions, [](const auto& source) {
    return std::ranges::all_of(source.second->leaves,
                               [](const auto& leaf) { return pg::holds_lock(leaf.first, AccessShareLock); });
  });
}

bool has_current_partitions(const Compiled& compiled) {
  if (compiled.dependencies->partitions.empty()) return true;
  PG(AcceptInvalidationMessages());
  const auto now = analyze::dependencies_of(compiled.definition.query_view);
  return std::ranges::all_of(compiled.dependencies->partitions, [&](const auto& entry) {
    return now->partitions.contains(entry.first) &&
           now->partitions.at(entry.first)->digest == entry.second->digest;
  });
}

void check_partitions_read(const Compiled& compiled) {
  if (has_current_partitions(compiled)) return;
  for (const auto& entry : compiled.dependencies->partitions) {
    for (const auto& [table, leaf] : entry.second->leaves) {
      if (!pg::holds_lock(table, AccessShareLock, AccessShareLock)) continue;
      if (const pg::CatalogRow<FormData_pg_class> now(RELOID, table); !now || now->relfilenode == leaf.file)
        continue;
      throw pg::Error(
          ERRCODE_T_R_SERIALIZATION_FAILURE,
          fmt::format("{} was truncated or rewritten during the refresh", pg::relation_name(table)), "",
          "Refresh again.");
    }
  }
}

}  // namespace pg_trickle::refresh
