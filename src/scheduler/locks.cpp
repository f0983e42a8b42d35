#include "pg_trickle/scheduler/observe.hpp"

namespace pg_trickle::scheduler {
namespace {

// Asking who blocks a process stops the whole lock manager, so the ordinary waits of a busy server are
// spared.
constexpr int kMomentMilliseconds = 20;

bool available(const LOCKTAG& tag, LOCKMODE mode) {
  if (PG(LockAcquire(&tag, mode, true, true)) == LOCKACQUIRE_NOT_AVAIL) return false;
  PG(LockRelease(&tag, mode, true));
  return true;
}

std::vector<int> blockers_of(int pid) {
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  ArrayType* array = PG(DatumGetArrayTypeP(DirectFunctionCall1(pg_blocking_pids, Int32GetDatum(pid))));
  if (ARR_NDIM(array) == 0) return {};
  const std::span pids(reinterpret_cast<const int*>(ARR_DATA_PTR(array)), ARR_DIMS(array)[0]);
  return {pids.begin(), pids.end()};
}

}  // namespace

bool transaction_ended(TransactionId xid) {
  LOCKTAG tag;
  SET_LOCKTAG_TRANSACTION(tag, xid);
  return available(tag, ShareLock);
}

bool database_wanted(Oid database) {
  LOCKTAG tag;
  SET_LOCKTAG_OBJECT(tag, InvalidOid, DatabaseRelationId, database, 0);
  return !available(tag, RowExclusiveLock);
}

std::vector<LockWait> lock_waits() {
  std::vector<LockWait> waits;
  const TimestampTz now = GetCurrentTimestamp();
  for (PGPROC& process : std::span(ProcGlobal->allProcs, MaxBackends)) {
    const auto since = static_cast<TimestampTz>(pg_atomic_read_u64(&process.waitStart));
    if (process.waitLock != nullptr && TimestampDifferenceExceeds(since, now, kMomentMilliseconds)) {
      waits.push_back({process.pid, blockers_of(process.pid)});
    }
  }
  return waits;
}

}  // namespace pg_trickle::scheduler
