// Transaction-level locks of our own, each tied to a table but in conflict with nothing that users do to it.
#pragma once

#include "pg_trickle/pg/compat.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::pg {

enum class Lock : uint16 {
  Refresh = 1,  // on a stream table: for changing its rows, state or definition
  Capture,      // on a source: for changing how it is captured
  Retention,  // on a source: shared by a reader whose frontier is not yet committed, exclusive for discarding
  Numbering,  // on the sequence of serial numbers: for taking one
};

inline LOCKTAG lock_tag(Lock lock, Oid relid) {
  LOCKTAG tag;
  SET_LOCKTAG_OBJECT(tag, MyDatabaseId, RelationRelationId, relid, static_cast<uint16>(lock));
  return tag;
}

inline bool acquire(Lock lock, Oid relid, LOCKMODE mode, bool wait) {
  const LOCKTAG tag = lock_tag(lock, relid);
  return call([&] {
    const bool acquired = LockAcquire(&tag, mode, false, !wait) != LOCKACQUIRE_NOT_AVAIL;
    AcceptInvalidationMessages();
    return acquired;
  });
}

inline void lock(Lock lock, Oid relid, LOCKMODE mode = ExclusiveLock) { acquire(lock, relid, mode, true); }
inline bool try_lock(Lock lock, Oid relid) { return acquire(lock, relid, ExclusiveLock, false); }

// Whether this transaction holds it exclusively.
inline bool holds(Lock lock, Oid relid) { return compat::lock_held(lock_tag(lock, relid), ExclusiveLock); }

// Whether no other transaction holds the lock. Whoever held it before has then sent its invalidations.
inline bool is_free(Lock lock, Oid relid) {
  const LOCKTAG tag = lock_tag(lock, relid);
  return try_lock(lock, relid) && PG(LockRelease(&tag, ExclusiveLock, false));
}

// Whether this transaction holds a lock on the relation of a strength from `mode` to `strongest`.
inline bool holds_lock(Oid relid, LOCKMODE mode, LOCKMODE strongest = AccessExclusiveLock) {
  LOCKTAG tag;
  SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
  for (; mode <= strongest; ++mode) {
    if (compat::lock_held(tag, mode)) return true;
  }
  return false;
}

// ACCESS SHARE locks that last as long as the scope.
class ReadLocks : Scope {
 public:
  ReadLocks() = default;
  ~ReadLocks() {
    if (unwinding()) return;
    for (const Oid relid : locked_) UnlockRelationOid(relid, AccessShareLock);
  }

  void take(Oid relid) {
    PG(LockRelationOid(relid, AccessShareLock));
    locked_.push_back(relid);
  }

  bool try_take(Oid relid) {
    // The holder of another lock goes ahead of those who wait for it, but only if it asks to wait.
    if (holds_lock(relid, AccessShareLock)) {
      take(relid);
    } else if (PG(ConditionalLockRelationOid(relid, AccessShareLock))) {
      locked_.push_back(relid);
    } else {
      return false;
    }
    return relation_owner(relid) != InvalidOid;
  }

  bool try_take_with_indexes(Oid relid) {
    if (!try_take(relid)) return false;
    // Listing them takes the lock once more.
    locked_.push_back(relid);
    return std::ranges::all_of(indexes_of(relid), [&](Oid index) { return try_take(index); });
  }

 private:
  std::vector<Oid> locked_;
};

// GetLatestSnapshot() fails in a parallel plan. A catalog snapshot is new for a relation with no cache.
inline Snapshot latest_snapshot() {
  return PG(IsInParallelMode() ? GetCatalogSnapshot(InvalidOid) : GetLatestSnapshot());
}

// Tries `attempt` every millisecond, until it succeeds or `deadline` has passed.
inline bool poll(TimestampTz deadline, const std::function<bool()>& attempt) {
  while (!attempt()) {
    if (GetCurrentTimestamp() >= deadline) return false;
    check_for_interrupts();
    pg_usleep(1000);
  }
  return true;
}

inline TimestampTz in_milliseconds(int count) {
  return TimestampTzPlusMilliseconds(GetCurrentTimestamp(), count);
}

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
