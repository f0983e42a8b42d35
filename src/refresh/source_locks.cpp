#include "pg_trickle/refresh/source_locks.hpp"

#include "pg_trickle/delta/lineage.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::refresh {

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
