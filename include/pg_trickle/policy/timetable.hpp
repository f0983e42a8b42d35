// When each stream table is refreshed. A table waits for its time, then in its database's queue, then runs.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "pg_trickle/policy/deadlines.hpp"
#include "pg_trickle/policy/load.hpp"
#include "pg_trickle/policy/schedule.hpp"

namespace pg_trickle::policy {

struct TableKey {
  uint32_t database = 0;
  uint32_t table = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): the check mistakes the implied "!= 0" for a pointer.
  auto operator<=>(const TableKey&) const = default;
};

// What a calculated schedule shortens to while reads have to fold its pending changes in.
inline constexpr Duration kIntervalWhileRead = std::chrono::milliseconds(50);

struct TableSpec {
  Schedule schedule;
  // When the table was last known to be right. It places the first refresh.
  Instant fresh_at;
};

enum class Result { Done, Busy, LockTimeout, GaveWay, MissedDeadline, Interrupted, Failed };

// What holds a table's refresh back.
enum class Hold { None, Load, CpuShare, Queue, Running, Lock, Deadline, Failure };

struct Standing {
  Instant due;
  // What the cost of its last refresh stretches a calculated schedule to.
  Duration least_interval{};
  Hold hold = Hold::None;
};

struct Task {
  TableKey key;
  Deadlines deadlines;
  bool urgent = false;
  Instant due{};
};

struct TimetableLimits {
  size_t queue_length = 1;
  int concurrency = 1;
  Deadlines caps;
};

class Timetable {
 public:
  void set_limits(const TimetableLimits& limits) { limits_ = limits; }
  // Makes `specs` the database's scheduled tables.
  void set_tables(uint32_t database, const std::map<uint32_t, TableSpec>& specs, Instant now);
  // Forgets a table's failures and misses.
  void reset_backoff(TableKey key, Instant now);
  // Puts a table ahead of the others and beyond deferral, for its next refresh.
  void make_urgent(TableKey key, Instant now);
  // Shortens a calculated schedule, for the next refresh.
  void expedite(TableKey key, Instant now);

  // Queues the tables whose time has come.
  void advance(Instant now, Throttle throttle);
  // The database's table that may start now.
  [[nodiscard]] std::optional<Task> next(uint32_t database) const;
  void start(TableKey key, Instant now);
  void finish(TableKey key, Result result, Instant now, bool large_delta = false);

  // When advance() next has something to do, unless a refresh starts or ends first.
  [[nodiscard]] Instant next_event() const;
  // The tables whose standing changed since the last call.
  std::map<TableKey, Standing> take_changes();

  [[nodiscard]] size_t queued() const { return queued_; }
  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int64_t deferrals() const { return deferrals_; }
  // Whether the last advance() left a due table outside the queue.
  [[nodiscard]] bool overflowing() const { return overflowing_; }

 private:
  struct Table {
    Schedule schedule;
    // From 0 to 1: the table's place in each period.
    double phase = 0;
    Instant last_start;
    Instant due;
    Duration cost{};
    bool large_delta = false;
    Hold hold = Hold::None;
    bool urgent = false;
    bool expedited = false;
    bool deferred = false;
    int yields = 0;
    int deadline_misses = 0;
    int failures = 0;

    [[nodiscard]] Duration interval() const;
    [[nodiscard]] bool slow() const;
    [[nodiscard]] Instant next_due(Instant now) const;
  };

  void add(TableKey key, const TableSpec& spec, Instant now);
  void withdraw(TableKey key, const Table& table);
  void wait_until(TableKey key, Table& table, Instant due, Hold hold);
  void set_hold(TableKey key, Table& table, Hold hold);
  bool defer(TableKey key, Table& table, Instant now);
  [[nodiscard]] bool room_for_slow_table() const;

  TimetableLimits limits_;
  Throttle throttle_;
  std::map<TableKey, Table> tables_;
  std::set<std::pair<Instant, TableKey>> waiting_;
  std::map<uint32_t, std::deque<uint32_t>> queues_;
  // When each started, and whether it was expected to be slow.
  std::map<TableKey, std::pair<Instant, bool>> running_;
  std::map<TableKey, Standing> changes_;
  Instant now_;
  size_t queued_ = 0;
  int64_t tables_added_ = 0;
  int64_t deferrals_ = 0;
  bool overflowing_ = false;
};

// Start-time fair queueing of databases: the one that has had least of the workers' time goes first.
class FairShare {
 public:
  void sort(std::vector<uint32_t>& databases) {
    std::ranges::stable_sort(databases, {}, [this](uint32_t database) { return served_[database]; });
  }
  // A database saves up nothing while it is idle.
  void start(uint32_t database) { present_ = served_[database] = std::max(served_[database], present_); }
  void charge(uint32_t database, Duration time) { served_[database] += time; }
  void forget(uint32_t database) { served_.erase(database); }

 private:
  std::map<uint32_t, Duration> served_;
  Duration present_{};
};

}  // namespace pg_trickle::policy
