// A request for ACCESS EXCLUSIVE makes every later reader wait for every earlier one. So we first wait for
// the transactions that have the relations open, and not for the relations. That is in nobody's way, and the
// server still finds a deadlock with one of them. Those that began meanwhile are mostly short. Only a place
// in the queue lets them drain, so we take one, but give it up soon.
#include "pg_trickle/pg/exclusive_lock.hpp"

#include "pg_trickle/pg/lock.hpp"

namespace pg_trickle::pg {
namespace {

constexpr int kMostQueueingMs = 25;
constexpr int kBetweenTriesMs = 200;

void wait_for_users_of(Oid relid) {
  LOCKTAG tag;
  SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
  PG(WaitForLockers(tag, AccessExclusiveLock, false));
}

}  // namespace

bool try_lock_exclusively(const std::vector<Oid>& relations) {
  const TimestampTz deadline = in_milliseconds(kMostQueueingMs);
  try {
    in_subtransaction([&] {
      const LocalSettings settings;
      for (const Oid relid : relations) {
        const long left = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);
        settings.set("lock_timeout", std::to_string(std::max(left, 1L)));
        PG(LockRelationOid(relid, AccessExclusiveLock));
      }
    });
  } catch (const Error& error) {
    if (!is_lock_failure(error)) throw;
    return false;
  }
  return true;
}

void lock_between_reads(const std::vector<Oid>& relations) {
  const TimestampTz deadline = LockTimeout > 0 ? in_milliseconds(LockTimeout) : DT_NOEND;
  for (;;) {
    std::ranges::for_each(relations, wait_for_users_of);
    if (try_lock_exclusively(relations)) return;
    if (GetCurrentTimestamp() >= deadline)
      throw Error(ERRCODE_LOCK_NOT_AVAILABLE, "canceling statement due to lock timeout");
    poll(in_milliseconds(kBetweenTriesMs), [] { return false; });
  }
}

}  // namespace pg_trickle::pg
