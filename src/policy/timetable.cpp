#include "pg_trickle/policy/timetable.hpp"

#include <numbers>
#include <utility>

namespace pg_trickle::policy {
namespace {

using namespace std::chrono_literals;

constexpr Duration kWidestJitter = 10s;
constexpr Duration kCronJitter = 2s;
constexpr Duration kSlowRefresh = 500ms;
// How often a deferred table checks whether the load has gone.
constexpr Duration kDeferralStep = 1s;
constexpr Duration kBusyDelay = 100ms;
constexpr int kRestPerCost = 10;
// More tables than this share their starts. Small refreshes cost less in a row, on a warm processor.
constexpr double kPhases = 60;

}  // namespace

Duration Timetable::Table::interval() const {
  if (schedule.kind != Schedule::Kind::Calculated) return schedule.interval;
  const Duration wanted = expedited ? std::min(schedule.interval, kIntervalWhileRead) : schedule.interval;
  return std::max(wanted, cost * kRestPerCost);
}

bool Timetable::Table::slow() const { return cost >= kSlowRefresh || deadline_misses > 0; }

// Starts lie on a grid that is offset by the table's phase, so tables stay spread out whatever delays them.
Instant Timetable::Table::next_due(Instant now) const {
  if (schedule.kind == Schedule::Kind::Cron) {
    return std::max(next_firing(schedule.cron, last_start), now) + scaled(kCronJitter, phase);
  }
  const Duration step = interval() / ((interval() + kWidestJitter - 1us) / kWidestJitter);
  const Instant target = last_start + interval();
  const auto on_grid = [&](Instant time) {
    return time - (time.time_since_epoch() - scaled(step, phase)) % step;
  };
  const Instant slot = std::max(on_grid(target), on_grid(now) + step);
  // Rounding down must not eat the rest that a costly table has earned.
  return interval() > schedule.interval ? std::max(slot, target) : slot;
}

void Timetable::set_tables(uint32_t database, const std::map<uint32_t, TableSpec>& specs, Instant now) {
  for (auto it = tables_.lower_bound({database, 0}); it != tables_.end() && it->first.database == database;) {
    auto& [key, table] = *it;
    const auto spec = specs.find(key.table);
    if (spec == specs.end()) {
      withdraw(key, table);
      changes_.erase(key);
      it = tables_.erase(it);
      continue;
    }
    if (std::exchange(table.schedule, spec->second.schedule) != table.schedule && !running_.contains(key)) {
      wait_until(key, table, table.next_due(now), Hold::None);
    }
    ++it;
  }
  for (const auto& [table, spec] : specs) {
    if (!tables_.contains({database, table})) add({database, table}, spec, now);
  }
}

void Timetable::add(TableKey key, const TableSpec& spec, Instant now) {
  Table& table = tables_[key];
  table.schedule = spec.schedule;
  // Multiples of the golden ratio are evenly spread, however many there are.
  const double share = std::fmod(static_cast<double>(++tables_added_) * std::numbers::phi, 1);
  table.phase = std::floor(share * kPhases) / kPhases;
  table.last_start = spec.fresh_at;
  const bool never_filled = spec.fresh_at == Instant();
  if (!running_.contains(key)) wait_until(key, table, never_filled ? now : table.next_due(now), Hold::None);
}

void Timetable::reset_backoff(TableKey key, Instant now) {
  const auto found = tables_.find(key);
  if (found == tables_.end()) return;
  Table& table = found->second;
  table.failures = table.yields = table.deadline_misses = 0;
  if (table.hold == Hold::Failure) wait_until(key, table, now, Hold::None);
}

void Timetable::make_urgent(TableKey key, Instant now) {
  const auto found = tables_.find(key);
  if (found == tables_.end() || running_.contains(key)) return;
  Table& table = found->second;
  // Urgency is no reason to hammer a table that is backing off.
  if (std::exchange(table.urgent, true) || table.failures > 0 || table.yields > 0) return;
  wait_until(key, table, std::min(table.due, now), Hold::None);
}

void Timetable::expedite(TableKey key, Instant now) {
  const auto found = tables_.find(key);
  if (found == tables_.end() || found->second.schedule.kind != Schedule::Kind::Calculated) return;
  Table& table = found->second;
  if ((table.hold != Hold::None && table.hold != Hold::Load) || std::exchange(table.expedited, true)) return;
  wait_until(key, table, std::min(table.due, std::max(table.last_start + table.interval(), now)), Hold::None);
}

void Timetable::withdraw(TableKey key, const Table& table) {
  const auto queue = queues_.find(key.database);
  if (waiting_.erase({table.due, key}) > 0 || queue == queues_.end()) return;
  queued_ -= std::erase(queue->second, key.table);
  if (queue->second.empty()) queues_.erase(queue);
}

void Timetable::wait_until(TableKey key, Table& table, Instant due, Hold hold) {
  withdraw(key, table);
  table.due = due;
  waiting_.emplace(due, key);
  set_hold(key, table, hold);
}

void Timetable::set_hold(TableKey key, Table& table, Hold hold) {
  table.hold = hold;
  changes_[key] = {table.due, table.cost * kRestPerCost, hold};
}

bool Timetable::defer(TableKey key, Table& table, Instant now) {
  if (table.urgent || throttle_.stretch <= 1) return false;
  // Putting a large delta off saves nothing. It makes one long transaction, during which the application's
  // hottest tables cannot be pruned.
  const double stretch = table.large_delta ? kMinStretch : throttle_.stretch;
  const Instant latest = table.last_start + scaled(table.interval(), stretch);
  if (now >= latest) return false;
  if (!std::exchange(table.deferred, true)) ++deferrals_;
  wait_until(key, table, std::min(latest, now + kDeferralStep), Hold::Load);
  return true;
}

void Timetable::advance(Instant now, Throttle throttle) {
  now_ = now;
  throttle_ = throttle;
  overflowing_ = false;
  while (!waiting_.empty() && waiting_.begin()->first <= now) {
    const TableKey key = waiting_.begin()->second;
    Table& table = tables_.at(key);
    if (defer(key, table, now)) continue;
    overflowing_ = queued_ >= limits_.queue_length;
    if (overflowing_) return;
    waiting_.erase(waiting_.begin());
    std::deque<uint32_t>& queue = queues_[key.database];
    queue.insert(table.urgent ? queue.begin() : queue.end(), key.table);
    ++queued_;
    set_hold(key, table, throttle.out_of_cpu ? Hold::CpuShare : Hold::Queue);
  }
}

// The last place is kept for quick tables, if there are any.
bool Timetable::room_for_slow_table() const {
  const auto slow = std::ranges::count_if(running_, [this](const auto& run) {
    const auto& [start, expected_slow] = run.second;
    return expected_slow || now_ - start >= kSlowRefresh;
  });
  if (slow == 0 || slow + 1 < limits_.concurrency) return true;
  return std::ranges::all_of(
      tables_, [this](const auto& entry) { return entry.second.slow() || running_.contains(entry.first); });
}

std::optional<Task> Timetable::next(uint32_t database) const {
  const auto queue = queues_.find(database);
  if (queue == queues_.end() || running() >= limits_.concurrency) return std::nullopt;
  const bool room = room_for_slow_table();
  // Nor may the last place be spent waiting for a lock.
  const Duration lock_cap = room ? limits_.caps.lock : std::min(limits_.caps.lock, kShortestLockDeadline);
  for (const uint32_t id : queue->second) {
    const Table& table = tables_.at({database, id});
    if (!table.urgent && throttle_.out_of_cpu) continue;
    if (!table.urgent && table.slow() && !room) continue;
    return Task{
        {database, id},
        {lock_deadline(table.interval(), table.yields, lock_cap),
         statement_deadline(table.interval(), table.cost, table.deadline_misses, limits_.caps.statement)},
        table.urgent,
        table.due};
  }
  return std::nullopt;
}

void Timetable::start(TableKey key, Instant now) {
  Table& table = tables_.at(key);
  withdraw(key, table);
  running_[key] = {now, table.slow()};
  set_hold(key, table, Hold::Running);
}

void Timetable::finish(TableKey key, Result result, Instant now, bool large_delta) {
  const Instant start = running_.at(key).first;
  running_.erase(key);
  const auto found = tables_.find(key);
  if (found == tables_.end()) return;
  Table& table = found->second;
  switch (result) {
    case Result::Done:
      table = {table.schedule, table.phase, start, table.due, now - start, large_delta};
      return wait_until(key, table, table.next_due(now), Hold::None);
    case Result::Busy:
      return wait_until(key, table, now + std::min(table.interval(), kBusyDelay), Hold::Lock);
    case Result::GaveWay:
    case Result::Interrupted:
      table.cost = std::max(table.cost, now - start);
      [[fallthrough]];
    case Result::LockTimeout:
      return wait_until(key, table, now + delay_after_yield(++table.yields), Hold::Lock);
    case Result::MissedDeadline:
      ++table.deadline_misses;
      return wait_until(key, table, now, Hold::Deadline);
    case Result::Failed:
      table.cost = now - start;
      return wait_until(key, table, now + delay_after_failure(table.interval(), table.cost, ++table.failures),
                        Hold::Failure);
  }
}

Instant Timetable::next_event() const {
  if (waiting_.empty() || (overflowing_ && queued_ >= limits_.queue_length)) return Instant::max();
  return waiting_.begin()->first;
}

std::map<TableKey, Standing> Timetable::take_changes() { return std::exchange(changes_, {}); }

}  // namespace pg_trickle::policy
