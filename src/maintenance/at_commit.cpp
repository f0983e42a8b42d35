#include "pg_trickle/maintenance/at_commit.hpp"

#include "pg_trickle/capture/start.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/maintenance/readers.hpp"
#include "pg_trickle/pg/lock.hpp"

extern "C" {
#include <replication/syncrep.h>
#include <replication/walsender.h>
}

namespace pg_trickle::maintenance {
namespace {

using capture::SourceId;

// A refresh that read sources without a valid capture.
struct UncapturedRefresh {
  state::State state;
  std::set<SourceId> sources;
  bool close_gap;
  Snapshot snapshot;
};

struct PendingWork {
  std::vector<UncapturedRefresh> refreshes;
  std::set<SourceId> to_start;
  std::vector<std::function<void()>> tasks;
  bool narrow = false;
  bool commit_follows_prepare = false;
};

PendingWork& pending_work();

// The table may since have been dropped, refreshed again, or rolled back to a savepoint.
bool is_superseded(const UncapturedRefresh& refresh) {
  const auto state = state::find_state(refresh.state.table);
  return !state || state->frontier != refresh.state.frontier || state->gap != refresh.state.gap;
}

// Those that had no valid capture, and those whose capture has begun anew since.
std::set<SourceId> uncaptured_sources(const UncapturedRefresh& refresh) {
  std::set<SourceId> sources = refresh.sources;
  for (const auto& [source, columns] : refresh.state.needs) {
    const auto capture = capture::find_capture(source);
    if (!capture || !refresh.state.frontier || !capture->covers(columns, *refresh.state.frontier))
      sources.insert(source);
  }
  return sources;
}

// Starts the captures, and returns those that it could start, with the tables to await.
std::map<SourceId, std::vector<Oid>> start_all(const std::vector<UncapturedRefresh>& refreshes) {
  state::Needs wanted;
  for (const UncapturedRefresh& refresh : refreshes) {
    for (const SourceId source : uncaptured_sources(refresh)) {
      const capture::Columns& columns = refresh.state.needs.at(source);
      wanted[source].insert(columns.begin(), columns.end());
    }
  }
  std::map<SourceId, std::vector<Oid>> started;
  for (const auto& [source, columns] : wanted) {
    if (auto to_await = capture::start(source, columns)) started[source] = std::move(*to_await);
  }
  return started;
}

// Where the sources are quiet, this spares each table a rebuild. Writers wait from the lock until our commit,
// so it is taken only for sources that have not been written since the snapshot.
void close_gaps(std::vector<UncapturedRefresh> refreshes,
                const std::map<SourceId, std::vector<Oid>>& started) {
  std::set<SourceId> quiet;
  std::erase_if(refreshes, [&](UncapturedRefresh& refresh) {
    refresh.sources = uncaptured_sources(refresh);
    const bool unchanged =
        refresh.close_gap &&
        std::ranges::all_of(refresh.sources, [&](SourceId source) { return started.contains(source); }) &&
        capture::unchanged_since(refresh.sources, refresh.snapshot);
    if (unchanged) quiet.insert(refresh.sources.begin(), refresh.sources.end());
    return !unchanged;
  });
  std::vector<Oid> tables;
  for (const SourceId source : quiet)
    tables.insert(tables.end(), started.at(source).begin(), started.at(source).end());
  if (refreshes.empty() || (!tables.empty() && commit_waits_for_standby()) ||
      !capture::try_lock_out_writers(tables))
    return;
  std::ranges::for_each(quiet, capture::validate);
  for (const UncapturedRefresh& refresh : refreshes) {
    auto state = state::find_state(refresh.state.table);
    if (!state || !state->frontier || !capture::unchanged_since(refresh.sources, refresh.snapshot)) continue;
    state->gap.reset();
    state->frontier->note_sources_unchanged();
    save(*state);
  }
}

void before_commit(PendingWork due) {
  if (!catalog::store_is_usable()) return;
  const pg::UseSnapshot snapshot(PG(GetTransactionSnapshot()));
  for (const auto& task : due.tasks) task();
  const ReadersBySource all_readers =
      due.narrow || !due.to_start.empty() ? find_readers() : ReadersBySource{};
  if (due.narrow) narrow_captures(all_readers);
  for (const auto& [source, readers] : all_readers) {
    if (due.to_start.contains(source) && readers.active && !start_under_own_locks(source, readers.columns))
      capture::start(source, readers.columns);
  }
  std::erase_if(due.refreshes, is_superseded);
  close_gaps(due.refreshes, start_all(due.refreshes));
}

void on_transaction_event(XactEvent event, void* /*argument*/) {
  PendingWork& work = pending_work();
  if (work.refreshes.empty() && work.to_start.empty() && work.tasks.empty() && !work.narrow &&
      !work.commit_follows_prepare)
    return;
  pg::entry([&] {
    const PendingWork due = std::exchange(work, {});
    // A prepared transaction would keep those locks for as long as it stays prepared.
    if (event == XACT_EVENT_PRE_COMMIT || (event == XACT_EVENT_PRE_PREPARE && due.commit_follows_prepare))
      before_commit(due);
    if (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE) return;
    for (const UncapturedRefresh& refresh : due.refreshes) {
      PG(UnregisterSnapshotFromOwner(refresh.snapshot, TopTransactionResourceOwner));
    }
  });
}

// Made on first use, so that the application's sessions run no callback at commit.
PendingWork& pending_work() {
  static PendingWork* made = nullptr;
  if (made == nullptr) {
    PG(RegisterXactCallback(on_transaction_event, nullptr));
    made = new PendingWork;
  }
  return *made;
}

}  // namespace

void start_captures_at_commit(const state::State& state, const std::set<SourceId>& uncaptured,
                              bool close_gap) {
  Snapshot snapshot = PG(RegisterSnapshotOnOwner(GetActiveSnapshot(), TopTransactionResourceOwner));
  pending_work().refreshes.push_back({state, uncaptured, close_gap, snapshot});
}

void redirect_captures_at_commit(Oid from, Oid to) {
  for (UncapturedRefresh& refresh : pending_work().refreshes) {
    if (refresh.state.table == from) refresh.state.table = to;
  }
}

void start_capture_at_commit(SourceId source) { pending_work().to_start.insert(source); }

void do_at_commit(std::function<void()> task) { pending_work().tasks.push_back(std::move(task)); }

bool commit_waits_for_standby() {
  return SyncRepRequested() && SyncRepStandbyNames != nullptr && *SyncRepStandbyNames != '\0';
}

void expect_commit_after_prepare() { pending_work().commit_follows_prepare = true; }

void narrow_at_commit() { pending_work().narrow = true; }

bool start_under_own_locks(SourceId source, const capture::Columns& columns) {
  const auto all_locked = [](const std::vector<Oid>& tables) {
    return std::ranges::all_of(tables, [](Oid table) { return pg::holds_lock(table, ShareLock); });
  };
  if (!all_locked(capture::tables_to_await(source, columns))) return false;
  const auto to_await = capture::start(source, columns);
  if (!to_await || !all_locked(*to_await)) return false;
  capture::validate(source);
  return true;
}

}  // namespace pg_trickle::maintenance
