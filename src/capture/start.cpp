// A reader may rely on a capture only if every change that its frontier lacks was recorded. Writers are not
// locked out, so this works as CREATE INDEX CONCURRENTLY does.
//
// start() adds the triggers and columns, marks them as not valid, and invalidates the tables. A writer takes
// in invalidations when it locks its table, so only one that already had its lock when they were sent can
// miss them. A later transaction first sees the Capture lock free, which shows that they have been sent, then
// lists who holds a write lock on any member table, and waits for those to end. Then validate() stores its
// own id. A snapshot that sees that transaction sees every change that went unrecorded, so such a frontier
// lacks only recorded ones (Capture::covers). Any other reader rebuilds. A start in between changes `since`,
// and the wait begins again.
//
// A transaction that holds SHARE or more on the tables until it commits has no such writers to wait for, and
// may start and validate at once.
#include "pg_trickle/capture/start.hpp"

#include "pg_trickle/capture/buffer.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/capture/stop.hpp"
#include "pg_trickle/capture/triggers.hpp"
#include "pg_trickle/pg/lock.hpp"

namespace pg_trickle::capture {
namespace {

constexpr int kLockTimeoutMs = 100;

// The locks that other transactions hold on the source's tables in one of `modes`.
std::vector<LockInstanceData> locks_on(SourceId source, LOCKMASK modes) {
  const std::vector<Oid> members = member_tables(source, NoLock);
  const std::set<Oid> tables(members.begin(), members.end());
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  const LockData* all = PG(GetLockStatusData());
  std::vector<LockInstanceData> found;
  for (const LockInstanceData& lock : std::span(all->locks, all->nelements)) {
    const LOCKTAG& tag = lock.locktag;
    if (tag.locktag_type == LOCKTAG_RELATION && tag.locktag_field1 == MyDatabaseId &&
        tables.contains(tag.locktag_field2) && (lock.holdMask & modes) != 0 && lock.pid != MyProcPid) {
      found.push_back(lock);
    }
  }
  return found;
}

// Waiting for these locks delays no write. Autovacuum gives way after the deadlock timeout, which also makes
// us the one to lose a deadlock.
bool try_with_lock_timeout(const std::function<void()>& take_locks) {
  try {
    pg::in_subtransaction([&] {
      const pg::LocalSettings settings;
      settings.set("lock_timeout", std::to_string(kLockTimeoutMs)).set("deadlock_timeout", "10");
      take_locks();
    });
  } catch (const pg::Error& error) {
    if (!pg::is_lock_failure(error)) throw;
    return false;
  }
  return true;
}

void lock_against_maintenance(const std::vector<Oid>& tables) {
  for (const Oid table : tables) PG(LockRelationOid(table, ShareUpdateExclusiveLock));
}

// The locks that start() needs. The root's keeps partitions from being attached.
void lock_for_start(SourceId source) {
  pg::lock(pg::Lock::Capture, source.relid);
  const Capture capture = find_or_new_capture(source);
  if (!buffer_intact(capture) && !std::ranges::all_of(capture.segments, try_lock_segment, &Segment::relid))
    throw pg::Error(ERRCODE_LOCK_NOT_AVAILABLE, "a change buffer is in use");
  if (tables_lacking_triggers(capture).empty()) return;
  lock_against_maintenance({source.relid});
  for (std::vector<Oid> locked, lacking; (lacking = tables_lacking_triggers(capture)) != locked;
       locked = lacking)
    lock_against_maintenance(lacking);
}

Start now(bool valid) { return {current_transaction(), PG(GetCurrentCommandId(true)), valid}; }

// The writers that may have missed a capture's start.
struct Wait {
  std::map<int, Start> since;
  TimestampTz began;
  std::optional<std::vector<VirtualTransactionId>> writers{};
};

// Null unless an earlier transaction has left the capture to be validated.
Wait* wait_for(SourceId source) {
  static auto* waits = new std::map<SourceId, Wait>;
  const auto capture = find_capture(source);
  const auto is_ours = [](const auto& entry) {
    return !entry.second.valid &&
           entry.second.transaction == static_cast<int64>(GetTopFullTransactionIdIfAny().value);
  };
  if (!capture || !capture->awaits_validation() || std::ranges::any_of(capture->since, is_ours)) {
    waits->erase(source);
    return nullptr;
  }
  Wait& wait = (*waits)[source];
  if (wait.since != capture->since) wait = {capture->since, GetCurrentTimestamp()};
  return &wait;
}

bool writers_have_ended(SourceId source, Wait& wait) {
  if (!wait.writers) {
    if (!pg::is_free(pg::Lock::Capture, source.relid)) return false;
    wait.writers.emplace();
    for (const LockInstanceData& lock : locks_on(source, LOCKBIT_ON(RowExclusiveLock)))
      wait.writers->push_back(pg::compat::transaction_of(lock));
  }
  std::erase_if(*wait.writers,
                [](VirtualTransactionId writer) { return PG(VirtualXactLock(writer, false)); });
  return wait.writers->empty();
}

// True when there is nothing more to wait for.
bool try_validate(SourceId source, int timeout_ms) {
  Wait* wait = wait_for(source);
  if (wait != nullptr && writers_have_ended(source, *wait) && pg::try_lock(pg::Lock::Capture, source.relid)) {
    // It may have been widened before we had the lock.
    wait = wait_for(source);
    if (wait != nullptr && writers_have_ended(source, *wait)) validate(source);
    wait = wait_for(source);
  }
  return wait == nullptr || TimestampDifferenceExceeds(wait->began, GetCurrentTimestamp(), timeout_ms);
}

}  // namespace

bool is_started(const std::optional<Capture>& capture, const Columns& columns) {
  return capture && capture->records(columns) && triggers_in_place(*capture) && !find_stop(capture->source);
}

// The registry and the catalogs are read at different moments.
std::optional<Capture> find_settled_capture(SourceId source) {
  auto capture = find_capture(source);
  for (int tries = 0; tries < 2 && capture && !triggers_in_place(*capture); ++tries) {
    PG(AcceptInvalidationMessages());
    capture = find_capture(source);
  }
  return capture;
}

std::vector<Oid> tables_to_await(SourceId source, const Columns& columns) {
  const auto capture = find_capture(source);
  if (capture && capture->records(columns) && !capture->awaits_validation() && !find_stop(source) &&
      buffer_intact(*capture))
    return tables_lacking_triggers(*capture);
  return member_tables(source, NoLock);
}

std::optional<std::vector<Oid>> start(SourceId source, const Columns& columns) {
  if (!try_with_lock_timeout([&] { lock_for_start(source); }) || member_tables(source, NoLock).empty())
    return std::nullopt;
  const auto stopped = find_stop(source);
  std::vector<Oid> to_await = tables_to_await(source, columns);
  Capture capture = find_or_new_capture(source);
  const bool buffered = buffer_intact(capture);
  const auto has_space = [](Oid segment) { return has_free_space(storage_of(segment).tablespace); };
  if (stopped == catalog::Gap::DiskFull && is_well_placed(capture) &&
      !std::ranges::all_of(capture.active_segments(), has_space))
    return std::nullopt;
  if (buffered && is_started(capture, columns) && is_well_placed(capture)) return to_await;
  if (!buffered) {
    for (const Segment& segment : std::exchange(capture.segments, {})) drop_segment(segment.relid);
  }
  if (!is_well_placed(capture)) rotate(capture);
  if (stopped) clear_stops(source);
  if (stopped || !buffered || !triggers_in_place(capture)) {
    for (auto& entry : capture.since) entry.second = now(false);
    place_triggers(capture);
  }
  capture.since.emplace(0, now(false));
  for (const int column : columns) capture.since.emplace(column, now(false));
  save(capture);
  // Writers may remember a capture that the registry has lost.
  PG(CacheInvalidateRelcacheByRelid(source.relid));
  return to_await;
}

bool try_lock_out_writers(const std::vector<Oid>& tables) {
  // A vacuum would stand in the way too.
  if (!try_with_lock_timeout([&] { lock_against_maintenance(tables); })) return false;
  return pg::poll(pg::in_milliseconds(kLockTimeoutMs / 5), [&] {
    const auto refused = std::ranges::find_if_not(
        tables, [](Oid table) { return PG(ConditionalLockRelationOid(table, ShareLock)); });
    if (refused == tables.end()) return true;
    std::for_each(tables.begin(), refused, [](Oid table) { PG(UnlockRelationOid(table, ShareLock)); });
    return false;
  });
}

void validate(SourceId source) {
  Assert(pg::holds(pg::Lock::Capture, source.relid));
  auto capture = find_capture(source);
  if (!capture || !capture->awaits_validation()) return;
  for (auto& entry : capture->since) {
    if (!entry.second.valid) entry.second = now(true);
  }
  save(*capture);
}

void validate_after_writers(std::vector<SourceId> waiting, int timeout_ms) {
  pg::poll(DT_NOEND, [&] {
    std::erase_if(waiting, [&](SourceId source) { return try_validate(source, timeout_ms); });
    return waiting.empty();
  });
}

std::string find_blocker(SourceId source, bool started) {
  const LOCKMASK writes = LOCKBIT_ON(RowExclusiveLock);
  const std::vector<LockInstanceData> locks =
      locks_on(source, started ? writes : ~(writes | LOCKBIT_ON(AccessShareLock) | LOCKBIT_ON(RowShareLock)));
  // Prepared transactions first, then the one that has been writing longest.
  const auto rank = [](const LockInstanceData& lock) {
    const PGPROC* process = BackendPidGetProc(lock.pid);
    const TransactionId xid = process != nullptr ? process->xid : InvalidTransactionId;
    return std::pair(lock.pid == 0, xid != InvalidTransactionId ? ReadNextTransactionId() - xid : 0);
  };
  const auto oldest = std::ranges::max_element(locks, {}, rank);
  if (oldest == locks.end()) return "";
  return oldest->pid == 0 ? "a prepared transaction" : fmt::format("process {}", oldest->pid);
}

}  // namespace pg_trickle::capture
