// What the scheduler, its workers and ordinary backends share, under one lock.
#pragma once

#include <atomic>

#include "pg_trickle/pg/scope.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/policy/budget.hpp"
#include "pg_trickle/policy/timetable.hpp"

namespace pg_trickle::scheduler {

inline constexpr size_t kMaxWorkers = 64;

struct Job {
  enum class Kind { Discovery, Maintenance, Refresh };

  Kind kind = Kind::Discovery;
  // Only the database is set, unless this is a refresh.
  policy::Task task;
};

struct Report {
  policy::Result result = policy::Result::Interrupted;
  // Of a refresh: it found nothing to do, or it applied a large delta.
  bool idle = false;
  bool large_delta = false;
  // Of a discovery or maintenance: whether the database has the extension.
  bool installed = false;
  // Of a discovery.
  bool has_tables = false;
  // Of a round of maintenance. Any more are named by the next one.
  std::array<Oid, 32> urgent{};
};

// The mailbox of one worker.
struct Slot {
  enum class State { Idle, Assigned, Running, Finished };

  // Names the worker that may use the slot; any other exits.
  uint64 ticket = 0;
  int pid = 0;
  Latch* latch = nullptr;
  State state = State::Idle;
  Job job;
  Report report;
  // The statement deadline counts from here.
  policy::Instant clock_start;
  // Why the scheduler cancelled the job.
  std::optional<policy::Result> cancelled;
};

struct Announcement {
  policy::TableKey key;
  TransactionId xid = InvalidTransactionId;
  bool prepared = false;
};
static_assert(sizeof(Announcement) == policy::kRingEntryBytes);

struct Activity {
  int pid = 0;
  double load_pressure = 0;
  double cpu_share = 0;
  policy::Throttle throttle;
  int64 deferred_refreshes = 0;
  int running_refreshes = 0;
  int queued_refreshes = 0;
  int databases = 0;
  // When each was last seen.
  policy::Instant out_of_cpu_at;
  policy::Instant no_process_at;
  policy::Instant housekeeping_failed_at;
};

struct Shared {
  LWLock lock;
  int tranche = 0;
  Latch* scheduler_latch = nullptr;
  Activity activity;
  uint64 last_ticket = 0;
  std::array<Slot, kMaxWorkers> slots;

  size_t ring_length = 0;
  bool ring_overflowed = false;
  std::array<Announcement, policy::kMaxRingEntries> ring;

  // See note_read().
  size_t read_count = 0;
  std::array<policy::TableKey, 64> reads;

  // Where each SharedTable is; 0 until the first use.
  dsm_handle tables_area = 0;
  uint64 records_table = 0;
  uint64 read_counts_table = 0;

  // These need no lock.
  std::atomic<int64> refresh_cpu_microseconds = 0;
  std::atomic<int64> lock_yields = 0;
};

void reserve_shared_state();
// Only when the library is preloaded.
Shared& shared();

// Holds the lock.
class Locked : pg::Scope {
 public:
  Locked() { LWLockAcquire(&shared().lock, LW_EXCLUSIVE); }
  ~Locked() {
    if (!unwinding()) LWLockRelease(&shared().lock);
  }
  Shared* operator->() const { return &shared(); }
};

// The longest that any job may run.
inline policy::Duration deadline_cap() {
  return std::chrono::milliseconds(pg::settings().scheduled_statement_timeout_ms);
}

Activity current_activity();
void wake_scheduler();
// Sleeps until the latch is set or `timeout` has passed, then takes interrupts and new settings.
void wait_for_latch(policy::Duration timeout);
void take_new_settings();

policy::Instant to_instant(TimestampTz timestamp);
TimestampTz to_timestamp(policy::Instant instant);
inline policy::Instant present() { return to_instant(GetCurrentTimestamp()); }

BackgroundWorker describe_process(const char* type, const char* function);
// The databases that accept connections. Runs its own transaction.
std::set<Oid> list_databases();

}  // namespace pg_trickle::scheduler
