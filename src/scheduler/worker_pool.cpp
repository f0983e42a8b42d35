#include "pg_trickle/scheduler/worker_pool.hpp"

#include <csignal>

#include "pg_trickle/scheduler/observe.hpp"
#include "pg_trickle/scheduler/records.hpp"

namespace pg_trickle::scheduler {
namespace {

using namespace std::chrono_literals;
using policy::Instant;

// A second worker in a database starts with cold caches, so a job first waits this long for the first one.
constexpr policy::Duration kWaitForWarmWorker = 50ms;
// A worker stays long enough to repay its start, even when other databases are waiting.
constexpr policy::Duration kShortestLife = 100ms;
constexpr policy::Duration kIdleLife = 30s;

size_t worker_limit() { return pg::settings().max_refresh_workers; }

// Under the lock, so that the signal cannot hit the worker's next job.
void cancel(Slot& slot, policy::Result cause) {
  Assert(LWLockHeldByMe(&shared().lock));
  if (slot.state != Slot::State::Running) return;
  slot.cancelled = slot.cancelled.value_or(cause);
  kill(slot.pid, SIGINT);
}

}  // namespace

bool WorkerPool::assign(const Job& job, Instant now) {
  std::vector<size_t> candidates;
  for (const auto& [index, worker] : workers_) {
    if (worker.database == job.task.key.database && !worker.leaving) candidates.push_back(index);
  }
  // Refreshes keep to the first worker, which has their plans, and housekeeping to the last.
  if (job.kind != Job::Kind::Refresh) std::ranges::reverse(candidates);
  bool free_soon = false;
  for (const size_t index : candidates) {
    const Worker& worker = workers_.at(index);
    if (worker.job) {
      free_soon = free_soon || now - worker.since < kWaitForWarmWorker;
    } else if (!free_soon || now - job.task.due >= kWaitForWarmWorker) {
      hand_over(index, job, now);
      return true;
    }
  }
  if (free_soon || database_wanted(job.task.key.database)) return false;
  if (workers_.size() < worker_limit() && launch(job, now)) return true;
  make_room(now);
  return false;
}

bool WorkerPool::launch(const Job& job, Instant now) {
  if (!list_databases().contains(job.task.key.database)) return false;
  size_t index = 0;
  while (workers_.contains(index)) ++index;
  const uint64 ticket = ++Locked()->last_ticket;
  BackgroundWorker process = describe_process("pg_trickle worker", "pg_trickle_worker_main");
  process.bgw_main_arg = UInt32GetDatum(index);
  process.bgw_notify_pid = MyProcPid;
  memcpy(process.bgw_extra, &ticket, sizeof(ticket));
  Locked()->slots.at(index) = {.ticket = ticket, .job = job};

  BackgroundWorkerHandle* handle = nullptr;
  const pg::AllocateIn lasting(TopMemoryContext);
  if (!PG(RegisterDynamicBackgroundWorker(&process, &handle))) {
    no_process_at_ = now;
    return false;
  }
  workers_[index] = {handle, job.task.key.database, now, now, std::nullopt, false};
  hand_over(index, job, now);
  return true;
}

void WorkerPool::hand_over(size_t index, const Job& job, Instant now) {
  Worker& worker = workers_.at(index);
  worker.job = job;
  worker.since = now;
  const Locked state;
  Slot& slot = state->slots.at(index);
  slot.job = job;
  slot.report = {};
  slot.cancelled.reset();
  slot.state = Slot::State::Assigned;
  if (slot.latch != nullptr) SetLatch(slot.latch);
}

// Retires the worker that has been idle longest, unless one is on its way out already.
void WorkerPool::make_room(Instant now) {
  std::optional<size_t> idlest;
  for (const auto& [index, worker] : workers_) {
    if (worker.leaving) return;
    if (worker.job || now - worker.launched < kShortestLife) continue;
    if (!idlest || worker.since < workers_.at(*idlest).since) idlest = index;
  }
  if (idlest) retire(*idlest);
}

void WorkerPool::retire(size_t index) {
  Worker& worker = workers_.at(index);
  if (std::exchange(worker.leaving, true)) return;
  if (worker.job) return TerminateBackgroundWorker(worker.handle);
  const Locked state;
  Slot& slot = state->slots.at(index);
  slot.ticket = 0;
  if (slot.latch != nullptr) SetLatch(slot.latch);
}

std::vector<Completion> WorkerPool::collect(Instant now) {
  std::vector<Completion> completions;
  for (auto it = workers_.begin(); it != workers_.end();) {
    auto& [index, worker] = *it;
    pid_t pid = 0;
    const bool stopped = GetBackgroundWorkerPid(worker.handle, &pid) == BGWH_STOPPED;
    const Slot slot = Locked()->slots.at(index);
    if (worker.job && (stopped || slot.state == Slot::State::Finished)) {
      completions.push_back({*worker.job, slot.report, now - std::exchange(worker.since, now)});
      worker.job.reset();
    }
    if (stopped) {
      Locked()->slots.at(index) = {};
      pfree(worker.handle);
      it = workers_.erase(it);
      continue;
    }
    if (!worker.job && (now - worker.since > kIdleLife || index >= worker_limit())) retire(index);
    ++it;
  }
  return completions;
}

void WorkerPool::supervise(Instant now) {
  std::map<int, size_t> ours;
  for (const auto& [index, worker] : workers_) {
    const Locked state;
    Slot& slot = state->slots.at(index);
    if (!worker.job) continue;
    ours[slot.pid] = index;
    if (now - slot.clock_start > slot.job.task.deadlines.statement)
      cancel(slot, policy::Result::MissedDeadline);
  }
  // A prepared transaction blocks as process 0, and so does a worker that has not started.
  ours.erase(0);
  if (ours.empty()) return;
  for (const LockWait& wait : lock_waits()) {
    if (const auto own = ours.find(wait.waiter); own != ours.end()) {
      const int blocker = wait.blockers.empty() ? 0 : wait.blockers.front();
      const policy::TableKey key = Locked()->slots.at(own->second).job.task.key;
      update_record(key, [&](Record& record) { record.blocked_by_pid = blocker; });
      continue;
    }
    for (const int blocker : wait.blockers) {
      if (ours.contains(blocker)) cancel(Locked()->slots.at(ours.at(blocker)), policy::Result::GaveWay);
    }
  }
}

void WorkerPool::stop_workers(Oid database) {
  for (const auto& [index, worker] : workers_) {
    if (worker.database == database) retire(index);
  }
}

std::set<Oid> WorkerPool::databases() const {
  std::set<Oid> result;
  for (const auto& [index, worker] : workers_) result.insert(worker.database);
  return result;
}

bool WorkerPool::busy() const {
  return std::ranges::any_of(workers_, [](const auto& entry) { return entry.second.job.has_value(); });
}

policy::Duration WorkerPool::age_of_oldest_refresh(Instant now) const {
  Instant oldest = now;
  const Locked state;
  for (const auto& [index, worker] : workers_) {
    const Slot& slot = state->slots.at(index);
    if (slot.state == Slot::State::Running && slot.job.kind == Job::Kind::Refresh)
      oldest = std::min(oldest, slot.clock_start);
  }
  return now - oldest;
}

void WorkerPool::terminate_all() {
  const Locked state;
  for (Slot& slot : state->slots) {
    if (slot.pid != 0 && slot.state == Slot::State::Running) kill(slot.pid, SIGTERM);
    slot = {};
  }
}

}  // namespace pg_trickle::scheduler
