// Transaction-level locks of our own, each tied to a table but in conflict with nothing that users do to it.
#pragma once

#include "pg_trickle/pg/error.hpp"

namespace pg_trickle::pg {

enum class Lock : uint16 {
  Refresh = 1,  // on a stream table: for changing its rows, state or definition
  Capture,      // on a source: for changing how it is captured
  Retention,  // on a source: shared by a reader whose frontier is not yet committed, exclusive for discarding
};

inline bool acquire(Lock lock, Oid relid, LOCKMODE mode, bool wait) {
  return call([&] {
    LOCKTAG tag;
    SET_LOCKTAG_OBJECT(tag, MyDatabaseId, RelationRelationId, relid, static_cast<uint16>(lock));
    const bool acquired = LockAcquire(&tag, mode, false, !wait) != LOCKACQUIRE_NOT_AVAIL;
    AcceptInvalidationMessages();
    return acquired;
  });
}

inline void lock(Lock lock, Oid relid, LOCKMODE mode = ExclusiveLock) { acquire(lock, relid, mode, true); }
inline bool try_lock(Lock lock, Oid relid) { return acquire(lock, relid, ExclusiveLock, false); }

// The other transactions whose locks on the relation conflict with `mode`.
inline std::span<const VirtualTransactionId> conflicting_transactions(Oid relid, LOCKMODE mode) {
  LOCKTAG tag;
  SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
  int count = 0;
  const VirtualTransactionId* found = PG(GetLockConflicts(&tag, mode, &count));
  return {found, found + count};
}

inline bool is_lock_failure(const Error& error) {
  return error.sqlstate() == ERRCODE_LOCK_NOT_AVAILABLE || error.sqlstate() == ERRCODE_T_R_DEADLOCK_DETECTED;
}

}  // namespace pg_trickle::pg
