#include "pg_trickle/pg/retired_indexes.hpp"

#include "pg_trickle/pg/nodes.hpp"

extern "C" {
#include <catalog/index.h>
}

namespace pg_trickle::pg {

void retire_index(Oid table, Oid index) {
  for (const IndexStateFlagsAction step : {INDEX_DROP_CLEAR_VALID, INDEX_DROP_SET_DEAD}) {
    PG(index_set_state_flags(index, step));
    PG(CacheInvalidateRelcacheByRelid(table));
    PG(CommandCounterIncrement());
  }
}

void drop_retired_indexes(Oid table, bool (*is_ours)(Oid index), bool may_wait) {
  const auto lock = [&](Oid relid, LOCKMODE mode) {
    if (!may_wait) return PG(ConditionalLockRelationOid(relid, mode));
    PG(LockRelationOid(relid, mode));
    return true;
  };
  for (const auto& index : forms<FormData_pg_index>(IndexRelationId, IndexIndrelidIndexId, {table})) {
    if (index.indislive || !is_ours(index.indexrelid) || !lock(table, ShareUpdateExclusiveLock) ||
        !lock(index.indexrelid, AccessExclusiveLock) || PG(get_rel_relkind(index.indexrelid)) == '\0')
      continue;
    const ObjectAddress address{RelationRelationId, index.indexrelid, 0};
    PG(performDeletion(&address, DROP_RESTRICT,
                       PERFORM_DELETION_INTERNAL | PERFORM_DELETION_CONCURRENT_LOCK));
    PG(CommandCounterIncrement());
  }
}

}  // namespace pg_trickle::pg
