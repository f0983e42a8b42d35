#include "pg_trickle/immediate/backlog.hpp"

#include "pg_trickle/capture/own_changes.hpp"
#include "pg_trickle/capture/start.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/refresh/preparation.hpp"
#include "pg_trickle/refresh/reconcile.hpp"
#include "pg_trickle/refresh/running_writes.hpp"
#include "pg_trickle/state/state.hpp"

namespace pg_trickle::immediate {
namespace {

using catalog::Reason;

bool is_altered_since_snapshot(const refresh::Compiled& compiled, const state::State& state) {
  Snapshot snapshot = GetActiveSnapshot();
  // A changed digest has been excused by the latest versions, which our snapshot must see too.
  if ((state.recorded != compiled.dependencies->digest() ||
       state.implicit != compiled.analysis.implicit.digest()) &&
      !state::dependencies_remembered_on(state.table, snapshot))
    return true;
  // Such a table may have been truncated or rewritten, and would look empty.
  return std::ranges::any_of(compiled.storage.tables, [&](Oid table) {
    const pg::CatalogRow<FormData_pg_class> row(RELOID, table);
    const TransactionId writer = HeapTupleHeaderGetXmin(row.tuple()->t_data);
    return PG(!TransactionIdIsCurrentTransactionId(writer) && XidInMVCCSnapshot(writer, snapshot));
  });
}

// A window's delta relies on its source's NOT NULL, which rows that are not stored have yet to pass.
bool breaks_not_null(Oid oid, const Overlay& overlay) {
  const pg::OpenRelation table(oid, NoLock);
  for (int attnum = 1; attnum <= table->rd_att->natts; ++attnum) {
    if (!TupleDescAttr(table->rd_att, attnum - 1)->attnotnull) continue;
    const int position = pg::live_position(table->rd_att, attnum);
    for (const Overlay::Row& row : overlay.added()) {
      if ((row.tuple()->t_infomask & HEAP_HASNULL) != 0 && att_isnull(position, row.tuple()->t_bits))
        return true;
    }
  }
  return false;
}

// The changes that an IMMEDIATE source has yet to store, or with a `direction` of -1 their undoing.
class UnstoredChanges final : public changes::ChangeSource {
 public:
  UnstoredChanges(Oid table, capture::Columns columns, std::shared_ptr<const Overlay> overlay, int direction)
      : table_(table), columns_(std::move(columns)), overlay_(std::move(overlay)), direction_(direction) {}

  [[nodiscard]] capture::Pending pending() const override {
    return {.rows = std::ssize(overlay_->added()) + std::ssize(overlay_->removed())};
  }

  bool read(TupleTableSlot* row, changes::Extent extent, const Visitor& visit) const override {
    if (extent == changes::Extent::Truncated) return true;
    const pg::OpenRelation table(table_, NoLock);
    TupleTableSlot* whole = pg::make_slot(pg::live_columns(table.get()));
    for (const int sign : {-1, 1}) {
      for (const Overlay::Row& change : sign != direction_ ? overlay_->removed() : overlay_->added()) {
        PG(slot_getallattrs(ExecStoreMinimalTuple(change.tuple(), whole, false)));
        ExecClearTuple(row);
        int next = 0;
        for (const int attnum : columns_) {
          const int position = pg::live_position(table->rd_att, attnum);
          row->tts_values[next] = whole->tts_values[position];
          row->tts_isnull[next++] = whole->tts_isnull[position];
        }
        row->tts_values[next] = Int32GetDatum(sign);
        row->tts_isnull[next] = false;
        PG(ExecStoreVirtualTuple(row));
        for (int64 copy = 0; copy < change.copies; ++copy)
          visit(row, {sign > 0 ? changes::Origin::Inserted : changes::Origin::Deleted});
      }
    }
    return true;
  }

 private:
  Oid table_;
  capture::Columns columns_;
  std::shared_ptr<const Overlay> overlay_;
  int direction_;
};

}  // namespace

Backlog::Backlog(refresh::Compiled& compiled, const EState* reader, const std::optional<Reached>& earlier,
                 bool despite_withdrawals)
    : compiled_(compiled),
      state_(state::find_state_on(compiled.definition.table, GetActiveSnapshot())
                 .value_or(state::State{compiled.definition.table})),
      goes_on_(earlier && earlier->stored == state_.frontier),
      // What becomes of frozen rows is decided from all of the changes.
      can_go_on_(compiled.definition.frozen_where.empty()) {
  for (const delta::Stage& stage : compiled.plan().stages) {
    if (stage.is_recomputed()) throw Unfoldable({Reason::NoRule, stage.why.words});
  }
  if (refresh::is_in_hand(state_.table)) throw Unfoldable({Reason::BeingRefreshed});
  if (!state_.gap && state_.unlogged && RecoveryInProgress()) throw Unfoldable({Reason::UnloggedOnStandby});
  const bool located = !state_.gap && refresh::locate_stages(compiled);
  state::State folded = state_;
  if (goes_on_ && earlier) folded.frontier = earlier->position.frontier();
  assessment_ = refresh::assess(compiled, folded);
  if (assessment_.gap) throw Unfoldable(*assessment_.gap);
  if (state_.queued_timestamp != 0) throw Unfoldable({Reason::Queued});
  if (!located) throw Unfoldable({Reason::StageLocked});
  if (is_altered_since_snapshot(compiled, state_)) throw Unfoldable({Reason::AlteredSinceSnapshot});
  for (const auto& source : compiled.plan().captured) add_source(source.first, reader, despite_withdrawals);
  if (goes_on_ && earlier) add_own_changes(earlier->position);
}

void Backlog::add_source(int number, const EState* reader, bool despite_withdrawals) {
  const capture::SourceId id = compiled_.analysis.sources[number];
  const bool may_lack_rows =
      GetTopTransactionIdIfAny() != InvalidTransactionId &&
      (capture::may_have_queued_changes() || refresh::has_volatile_trigger_condition(id));
  if (const Oid table = may_lack_rows ? refresh::find_running_write(id, reader) : InvalidOid)
    throw Unfoldable(catalog::gap_in(table, Reason::BeingWritten));
  refresh::Assessment::Source& source = assessment_.sources.at(id);
  // The list of partitions that it was compared with is that of the latest state, which need not be ours.
  if ((!source.changes->withdrawals().empty() && !despite_withdrawals) ||
      (compiled_.dependencies->partitions_of(id.relid, id.only) &&
       !changes::remembered_on(state_.table, id.relid, GetActiveSnapshot())))
    throw Unfoldable({Reason::PartitionsChanged});
  // A partition that has come is read whole, and would be again.
  if (source.changes->has_events()) can_go_on_ = false;
  if (goes_on_ && !can_go_on_) throw Unfoldable({Reason::PartitionsChanged});
  if (source.pending.rows == 0) return;
  work.changed_sources.emplace(number, std::move(source.changes));
  changes_[number] = source.pending.rows;
}

void Backlog::add_own_changes(const capture::Position& earlier) {
  const auto entries = capture::Position(GetActiveSnapshot(), earlier.tables()).own_entries_since(earlier);
  for (const auto& [number, columns] : compiled_.plan().captured) {
    const capture::SourceId id = compiled_.analysis.sources[number];
    std::vector<capture::Entry> own = entries;
    std::erase_if(own, [&](const capture::Entry& entry) { return entry.source != id.code(); });
    if (own.empty()) continue;
    changes::Request request({id}, columns, earlier.frontier(), state_.table,
                             compiled_.dependencies->partitions_of(id.relid, id.only));
    request.entries = std::move(own);
    add(number, changes::open_changes(request));
  }
}

void Backlog::add(int source, std::unique_ptr<changes::ChangeSource> more) {
  changes_[source] += more->pending().rows;
  work.changed_sources
      .try_emplace(source, std::move(assessment_.sources.at(compiled_.analysis.sources[source]).changes))
      .first->second->add(std::move(more));
}

void Backlog::add_upstream(int source, const std::shared_ptr<const Overlay>& before,
                           const std::shared_ptr<const Overlay>& now) {
  if (before == now) return;
  const capture::SourceId id = compiled_.analysis.sources[source];
  if (breaks_not_null(id.relid, *now)) throw Unfoldable(catalog::gap_in(id.relid, Reason::BreaksNotNull));
  for (const auto& [overlay, direction] : {std::pair(before, -1), std::pair(now, 1)}) {
    if (overlay && !overlay->empty())
      add(source, std::make_unique<UnstoredChanges>(id.relid, compiled_.needs.at(id), overlay, direction));
  }
}

std::vector<int> Backlog::changed_sources() const {
  std::vector<int> sources;
  sources.reserve(changes_.size());
  for (const auto& source : changes_) sources.push_back(source.first);
  return sources;
}

void Backlog::keep(int source, int64 changes) {
  changes_[source] = changes;
  if (changes > 0) return;
  changes_.erase(source);
  work.changed_sources.erase(source);
}

refresh::ChangeSize Backlog::size() const {
  refresh::ChangeSize size;
  for (const auto& [source, changes] : changes_) size.add(compiled_.analysis.sources[source], changes);
  return size;
}

Reached Backlog::reached(std::vector<Oid> tables) const {
  return {state_.frontier, {GetActiveSnapshot(), std::move(tables)}};
}

Cost cost_of_folding(const refresh::Compiled& compiled, int64 changes) {
  // Twenty rows of a scan, for each table that a change is joined to.
  constexpr Cost kCostOfChange = 0.5;
  return kCostOfChange * static_cast<double>(changes * std::ssize(compiled.analysis.sources));
}

// A reader takes no lock that keeps buffers from being recycled, since maintenance would then wait for any
// idle transaction. It checks afterwards that nothing it needed can have gone. A segment is recycled only
// when the latest frontier of every reader has passed it, or when the capture has been stopped or narrowed.
// So if our frontier is still the latest, and the capture still covers it, every change since then was there
// all along: neither a frontier nor a capture's start ever moves back. If a refresh has committed meanwhile,
// its frontier no longer protects what we need. But recycling updates the capture's row in the registry
// before it truncates, and that leaves a trace on the row even if it then aborts. So nothing was lost if no
// transaction that our snapshot does not see has touched that row, or the intake's.
void Backlog::require_retained() const {
  const auto latest = state::find_state(state_.table);
  const bool is_latest = latest && latest->frontier == state_.frontier;
  const auto is_kept = [&](const auto& need) {
    if (!is_latest) {
      return capture::untouched_since(need.first, GetActiveSnapshot()) &&
             capture::untouched_since(capture::kIntake, GetActiveSnapshot());
    }
    const auto capture = capture::find_capture(need.first);
    return capture && state_.frontier && capture::is_started(capture, need.second) &&
           capture->covers(need.second, *state_.frontier);
  };
  if (!std::ranges::all_of(compiled_.needs, is_kept)) throw Unfoldable({Reason::Recycled});
  if (!refresh::has_current_partitions(compiled_)) throw Unfoldable({Reason::PartitionsChanged});
}

}  // namespace pg_trickle::immediate
