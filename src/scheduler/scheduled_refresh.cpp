#include "pg_trickle/scheduler/jobs.hpp"

#include <ctime>

#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/catalog/history.hpp"
#include "pg_trickle/pg/function_safety.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/refresh/refresh.hpp"
#include "pg_trickle/scheduler/records.hpp"
#include "pg_trickle/scheduler/scheduler.hpp"

extern "C" {
#include <mb/pg_wchar.h>
}

namespace pg_trickle::scheduler {
namespace {

using namespace std::chrono_literals;
using policy::Result;

constexpr policy::Duration kPacingStep = 50ms;

void show_activity(Oid table, const std::string& progress) {
  const std::string text = fmt::format("pg_trickle: refreshing {}{}", pg::relation_name(table), progress);
  PG(pgstat_report_activity(STATE_RUNNING, text.c_str()));
}

// Sleeps while refreshes are over their CPU share, and leaves the next batch the whole deadline. A snapshot
// held meanwhile would keep the application's tables from being pruned.
void pace(const policy::Task& task, Slot& slot) {
  Assert(!IsTransactionState());
  account_for_cpu();
  while (true) {
    {
      const Locked lock;
      slot.clock_start = present();
    }
    if (task.urgent || !current_activity().throttle.out_of_cpu) return;
    wait_for_latch(kPacingStep);
  }
}

void apply_queue(const policy::Task& task, Slot& slot) {
  bool more = true;
  for (int64 batch = 1; more; ++batch) {
    pace(task, slot);
    pg::in_transaction([&] {
      show_activity(task.key.table, fmt::format(", batch {}", batch));
      more = refresh::apply_queued_batch(task.key.table);
    });
  }
}

// An upstream table that fails is read as it stands. Its own schedule reports the failure.
refresh::Outcome refresh_upstream(Oid table, const refresh::Request& request) {
  auto outcome = refresh::Outcome::Gone;
  const auto step = [&] {
    show_activity(table, "");
    outcome = refresh::refresh(table, request);
  };
  request.try_upstream(table, [&] {
    const bool failed = pg::query_error_in([&] { pg::in_transaction(step); }).has_value();
    if (failed) PG(AbortCurrentTransaction());
    return !failed;
  });
  return outcome;
}

// Its readers must not retry a failing table more often than its own schedule would. False if it was left
// alone.
bool try_unless_resting(Oid table, const std::function<bool()>& step) {
  const policy::TableKey key{MyDatabaseId, table};
  const policy::Instant start = present();
  const Record known = find_record(key).value_or(Record{});
  const bool retries_itself =
      known.consecutive_errors > 0 && known.spec.schedule.kind != policy::Schedule::Kind::Manual;
  if (retries_itself || start < known.rests_until) return false;
  if (step()) return true;
  const policy::Instant end = present();
  update_record(key,
                [&](Record& record) { record.rests_until = end + policy::rest_after_failure(end - start); });
  return true;
}

Report attempt(const policy::Task& task, Slot& slot) {
  refresh::Request request;
  request.scheduled = true;
  request.after_batch = [&](Oid table, int64 rows) {
    show_activity(table, fmt::format(", {} rows applied", rows));
    account_for_cpu();
  };
  bool upstream_idle = true;
  request.try_upstream = [&](Oid table, const std::function<bool()>& step) {
    if (!try_unless_resting(table, step)) upstream_idle = false;
  };
  request.before_recompute = [&](double seconds) {
    const Locked lock;
    policy::Duration& deadline = slot.job.task.deadlines.statement;
    deadline = policy::deadline_with_recompute(deadline, seconds, deadline_cap());
  };
  auto outcome = refresh::Outcome::Gone;
  std::vector<Oid> steps;
  const auto refresh_table = [&] {
    show_activity(task.key.table, "");
    outcome = refresh::refresh(task.key.table, request);
  };
  pg::in_transaction([&] {
    if (catalog::store_is_usable()) steps = refresh::independent_steps(task.key.table);
    if (steps.size() == 1) refresh_table();
  });
  for (size_t i = 0; i + 1 < steps.size(); ++i, request.alone = true) {
    const refresh::Outcome upstream = refresh_upstream(steps[i], request);
    if (upstream == refresh::Outcome::Busy) return {Result::Busy};
    upstream_idle = upstream_idle && upstream == refresh::Outcome::NothingToDo;
  }
  if (steps.size() > 1) pg::in_transaction(refresh_table);
  if (outcome == refresh::Outcome::Queued) apply_queue(task, slot);
  return {outcome == refresh::Outcome::Busy ? Result::Busy : Result::Done,
          upstream_idle && outcome == refresh::Outcome::NothingToDo,
          outcome == refresh::Outcome::AppliedLargeDelta};
}

Result classify(const pg::Error& error, const Slot& slot) {
  if (error.sqlstate() == ERRCODE_LOCK_NOT_AVAILABLE) return Result::LockTimeout;
  if (error.sqlstate() == ERRCODE_T_R_DEADLOCK_DETECTED) return Result::GaveWay;
  if (error.sqlstate() != ERRCODE_QUERY_CANCELED) return Result::Failed;
  const Locked lock;
  const Result cause = slot.cancelled.value_or(Result::Interrupted);
  // A deadline that can grow no further is a failure.
  return cause == Result::MissedDeadline && slot.job.task.deadlines.statement >= deadline_cap()
             ? Result::Failed
             : cause;
}

// The detail says which row it was, so a message that quotes a long value must leave it room.
std::string with_detail(const pg::Error& error) {
  if (error.data()->detail == nullptr) return error.what();
  return fmt::format("{}. {}", pg::clipped(error.what(), sizeof(Record::last_error) / 2),
                     error.data()->detail);
}

std::string describe(Result result, const pg::Error& error) {
  switch (result) {
    case Result::LockTimeout:
      return "could not get its locks in time";
    case Result::GaveWay:
      return "gave way to another session's lock request";
    case Result::MissedDeadline:
      return "missed its deadline; the next one is longer";
    case Result::Failed:
      return error.sqlstate() == ERRCODE_QUERY_CANCELED
                 ? "refresh ran longer than pg_trickle.scheduled_statement_timeout_ms"
                 : with_detail(error);
    default:
      return "cancelled";
  }
}

void count_failure(policy::TableKey key, int sqlstate, const std::string& message) {
  const std::string kept = pg::clipped(message, sizeof(Record::last_error) - 1);
  update_record(key, [&](Record& record) {
    ++record.consecutive_errors;
    ++record.failed_refreshes;
    record.last_sqlstate = sqlstate;
    strlcpy(record.last_error.data(), kept.c_str(), record.last_error.size());
  });
}

void record_miss(Oid table, TimestampTz start, bool failed, const std::string& message) {
  const std::optional<catalog::Definition> definition = catalog::find_definition(table);
  if (!definition) return;
  if (failed) pg::log(fmt::format("pg_trickle could not refresh {}: {}", pg::relation_name(table), message));
  catalog::record_history({.table = table,
                           .start_time = start,
                           .action = definition->mode == catalog::Mode::Full ? "FULL" : "DIFFERENTIAL",
                           .status = failed ? "FAILED" : "SKIPPED",
                           .error_message = failed ? message : "",
                           .reason = failed ? "" : message});
}

Report handle(const pg::Error& error, const policy::Task& task, Slot& slot, TimestampTz start) {
  const Result result = classify(error, slot);
  {
    // The scheduler cancels nothing in this state, so the record below gets written.
    const Locked lock;
    slot.state = Slot::State::Assigned;
    slot.report.result = result;
  }
  abort_job();
  const std::string message = describe(result, error);
  if (result == Result::Failed) count_failure(task.key, error.sqlstate(), message);
  if (result == Result::LockTimeout || result == Result::GaveWay) ++shared().lock_yields;
  pg::in_transaction([&] { record_miss(task.key.table, start, result == Result::Failed, message); });
  return {result};
}

}  // namespace

Report run_scheduled_refresh(const policy::Task& task, Slot& slot) {
  Assert(!IsTransactionState());
  static bool has_refreshed = false;
  const bool is_first = !std::exchange(has_refreshed, true);
  const TimestampTz start = GetCurrentTimestamp();
  try {
    const Report report = attempt(task, slot);
    if (report.result == Result::Done) {
      update_record(task.key, [&](Record& record) {
        record.consecutive_errors = record.blocked_by_pid = 0;
        record.spec.fresh_at = to_instant(start);
      });
    }
    return report;
  } catch (const pg::Error& error) {
    // An earlier refresh is to blame, and the next worker will not have run it.
    if (!pg::has_refused_function() || is_first) return handle(error, task, slot, start);
    abort_job();
    return {Result::Busy};
  } catch (const std::exception& error) {
    return handle(pg::Error(ERRCODE_INTERNAL_ERROR, error.what()), task, slot, start);
  }
}

void account_for_cpu() {
  static int64 accounted = 0;
  const int64 used = std::clock();
  static_assert(CLOCKS_PER_SEC == 1'000'000);
  shared().refresh_cpu_microseconds += used - std::exchange(accounted, used);
}

void account_for_parallel_worker() {
  const PGPROC* leader = MyProc->lockGroupLeader;
  // Without the lock, which an abort may not take. The leader waits for us, so its slot stands.
  if (leader != nullptr && std::ranges::count(shared().slots, leader->pid, &Slot::pid) > 0) account_for_cpu();
}

void abort_job() {
  disable_all_timeouts(false);
  QueryCancelPending = 0;
  PG(AbortOutOfAnyTransaction());
  LWLockReleaseAll();
}

}  // namespace pg_trickle::scheduler
