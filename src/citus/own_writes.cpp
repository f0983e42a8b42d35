#include "own_writes.hpp"

#include "cluster.hpp"
#include "description.hpp"
#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::citus {
namespace {

// The join reads the stream table too.
bool joining = false;

struct Joining : pg::Scope {
  Joining() { joining = true; }
  ~Joining() { joining = false; }
};

Oid copy_of(Oid reference) {
  static pg::Cache<Oid, Oid> cache;
  return cache.get(reference, [&](pg::Watch& watch) {
    const std::string name = name_of_shard(reference, shards_of(reference, {}).at(0).id);
    const Oid copy = PG(get_relname_relid(name.c_str(), get_rel_namespace(reference)));
    watch.relation(reference);
    watch.relation(copy);
    return copy;
  });
}

void refuse_if_written_apart(Oid shard, Oid reference) {
  const Oid copy = copy_of(reference);
  LOCKTAG tag;
  SET_LOCKTAG_RELATION(tag, MyDatabaseId, copy);
  int writers = 0;
  if (RecoveryInProgress()) return;
  PG(pfree(GetLockConflicts(&tag, ShareLock, &writers)));
  if (writers == 0 ||
      ask_catalogs(
          fmt::format("SELECT FROM pg_locks JOIN get_all_active_transactions() ON process_id = pid "
                      "WHERE relation = {} AND mode = 'RowExclusiveLock' AND pid <> pg_backend_pid() "
                      "AND global_pid = citus_backend_gpid()",
                      copy))
          .empty())
    return;
  throw pg::Error(ERRCODE_ACTIVE_SQL_TRANSACTION,
                  fmt::format("cannot read {} on this connection", pg::relation_name(shard)),
                  fmt::format("The transaction has written {} on another.", pg::relation_name(reference)),
                  "Begin the transaction with SET LOCAL citus.multi_shard_modify_mode = sequential.");
}

}  // namespace

std::vector<Oid> reference_tables_behind(Oid table) {
  static pg::Cache<Oid, std::vector<Oid>> cache;
  return cache.get(table, [&](pg::Watch& watch) {
    std::vector<Oid> found;
    std::set<Oid> seen{table};
    for (std::vector<Oid> waiting{table}; !waiting.empty();) {
      const Oid next = waiting.back();
      waiting.pop_back();
      watch.relation(next);
      const auto description = description_of(next);
      if (!description) {
        const auto distribution = distribution_of(next);
        if (distribution && distribution->kind == Distribution::Reference) found.push_back(next);
        continue;
      }
      for (const Oid source : named_sources(*description)) {
        if (seen.insert(source).second) waiting.push_back(source);
      }
    }
    return found;
  });
}

void join_own_writes(Oid table, const std::vector<Oid>& reference_tables) {
  for (const Oid reference : reference_tables) {
    if (joining || !pg::holds_lock(reference, RowExclusiveLock)) continue;
    const Joining scope;
    PG(set_config_option("citus.max_adaptive_executor_pool_size", "1", PGC_USERSET, PGC_S_SESSION,
                         GUC_ACTION_LOCAL, true, 0, false));
    // Only the nodes can tell that the condition is false, so each shard is asked, and none is scanned.
    pg::select_latest(
        fmt::format("SELECT pg_catalog.count(*) FROM {} own, {} written WHERE "
                    "pg_catalog.pg_backend_pid() IS NULL",
                    pg::relation_name(table), pg::relation_name(reference)));
  }
}

void require_own_writes(const PlannedStmt& statement) {
  for (const RangeTblEntry* entry : pg::items<RangeTblEntry>(statement.rtable)) {
    const auto description = entry->rtekind == RTE_RELATION ? description_of(entry->relid) : nullptr;
    if (!description || description->definition.mode != catalog::Mode::Immediate) continue;
    const std::vector<Oid> reference_tables = reference_tables_behind(entry->relid);
    if (!description->shard) join_own_writes(entry->relid, reference_tables);
    for (const Oid reference : description->shard ? reference_tables : std::vector<Oid>{})
      refuse_if_written_apart(entry->relid, reference);
  }
}

}  // namespace pg_trickle::citus
