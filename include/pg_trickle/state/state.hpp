// Where a stream table stands. Derived: without it the table is rebuilt.
#pragma once

#include "pg_trickle/capture/registry.hpp"
#include "pg_trickle/catalog/reason.hpp"
#include "pg_trickle/pg/meter.hpp"

namespace pg_trickle::state {

using Needs = std::map<capture::SourceId, capture::Columns>;

// What the latest refreshes found of one source.
struct Activity {
  static constexpr int64 kRemembered = 64;
  int64 refreshes = 0;
  int64 changed_in = 0;  // a bit for each, set if the query could see a change
  int64 rows = 0;        // about as many as were captured for them

  void add_refresh(bool changed, int64 captured) {
    if (refreshes == kRemembered) rows -= (rows + kRemembered - 1) / kRemembered;
    refreshes = std::min(refreshes + 1, kRemembered);
    changed_in = static_cast<int64>(static_cast<uint64>(changed_in) << 1 | (changed ? 1 : 0));
    rows += captured;
  }
};

struct State {
  Oid table = InvalidOid;
  // Buffers keep what it has not seen, even while there is a gap.
  std::optional<capture::Frontier> frontier{};
  std::optional<catalog::Gap> gap{};  // why the next refresh must rebuild
  std::string fault{};                // the error in our own SQL for which the last refresh recomputed
  // The refreshes that have done without deltas since the last that did not, and the cause of the newest.
  int32 recomputes_in_a_row = 0;
  catalog::Reason::Cause recompute_cause{};
  Needs needs{};
  std::map<capture::SourceId, Activity> activity{};  // for index advice
  Oid owner = InvalidOid;
  int64 layout = 0;   // of the stages that exist
  int64 storage = 0;  // of the stages' files and the write guards
  // Digests of the dependencies that the catalogs record, and of the others.
  int64 recorded = 0;
  int64 implicit = 0;
  bool always_stale = false;
  bool unlogged = false;           // a crash empties one of its sources or stages
  TimestampTz data_timestamp = 0;  // 0 until populated
  TimestampTz queued_timestamp =
      0;  // what data_timestamp becomes once the queue is applied; 0 without a queue
  double recompute_ms = 0;
  double delta_ms_per_row = 0;
  int64 differential_refreshes = 0;
  int64 full_refreshes = 0;
  int64 rows_changed = 0;
  double refresh_seconds = 0;
  double recompute_seconds = 0;  // by the clock, of the last one
  pg::Bill bill{};               // by all of its refreshes

  // The first cause is the one to report, unless a commit may yet find that it was none.
  [[nodiscard]] bool has_certain_gap() const { return gap && gap->cause != catalog::Gap::CaptureBeganLater; }
};

// Changes need the table's Refresh lock.
std::optional<State> find_state(Oid table);
// The one that goes with the rows that `snapshot` sees.
std::optional<State> find_state_on(Oid table, Snapshot snapshot);
std::vector<State> all_states();
void save(const State& state);
void record_gap(Oid table, const catalog::Gap& gap);
// Whether the server has crashed or failed over since an unlogged state was saved.
bool lost_unlogged_rows(const State& state);
// Call after a rebuild.
void plant_crash_sentinel(Oid table);
// Removes all that is kept for the table in ledgers.
void forget(Oid table);
// Makes that of `to` a copy of that of `from`, without a queue. The history of `to` stays as it is.
void copy_bookkeeping(Oid from, Oid to);
// Above READ COMMITTED, a state newer than the snapshot is a serialization failure.
void require_current_state(Oid table);

// The caller saves the state.
void remember_dependencies(State& state, const analyze::Dependencies& recorded,
                           const analyze::Dependencies& implicit);
// Unless the implicit ones are given, they are retraced from the last refresh's.
std::optional<catalog::Gap> find_changed_dependency(const State& state, const analyze::Dependencies& recorded,
                                                    const analyze::Dependencies* implicit = nullptr);
// Whether the versions that it compares with are those of the state that `snapshot` sees.
bool dependencies_remembered_on(Oid table, Snapshot snapshot);

}  // namespace pg_trickle::state
