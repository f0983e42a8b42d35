#include "pg_trickle/immediate/backlog.hpp"

#include "pg_trickle/capture/start.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/refresh/reconcile.hpp"
#include "pg_trickle/refresh/source_locks.hpp"
#include "pg_trickle/refresh/stored_rows.hpp"
#include "pg_trickle/refresh/trust.hpp"
#include "pg_trickle/state/dependencies.hpp"

namespace pg_trickle::immediate {
namespace {

using catalog::Gap;

// A change costs about as much to fold as twenty rows do to scan.
constexpr double kLongShare = 0.05;

[[noreturn]] void refuse(const Gap& gap) { throw Unfoldable("it awaits a rebuild: " + gap.summary()); }

// Such a table may have been truncated or rewritten, and would look empty.
bool is_altered_since(Oid table, Snapshot snapshot) {
  const pg::CatalogRow<FormData_pg_class> row(RELOID, table);
  const TransactionId writer = HeapTupleHeaderGetXmin(row.tuple()->t_data);
  return PG(!TransactionIdIsCurrentTransactionId(writer) && XidInMVCCSnapshot(writer, snapshot));
}

int times_opened_by(const EState* statement, Oid table) {
  if (statement == nullptr) return 0;
  return static_cast<int>(
      std::ranges::count_if(std::span(statement->es_relations, statement->es_range_table_size),
                            [&](Relation open) { return open != nullptr && open->rd_id == table; }));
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

// The captured changes to an IMMEDIATE source, if any, and then the ones that it has yet to store.
class UpstreamChanges final : public changes::ChangeSource {
 public:
  UpstreamChanges(std::unique_ptr<ChangeSource> captured, Oid table, capture::Columns columns,
                  std::shared_ptr<const Overlay> overlay)
      : captured_(std::move(captured)),
        table_(table),
        columns_(std::move(columns)),
        overlay_(std::move(overlay)) {}

  [[nodiscard]] capture::Pending pending() const override {
    capture::Pending pending = captured_ ? captured_->pending() : capture::Pending{};
    pending.rows += std::ssize(overlay_->added()) + std::ssize(overlay_->removed());
    return pending;
  }

  bool read(TupleTableSlot* row, const Visitor& visit) const override {
    if (captured_ && !captured_->read(row, visit)) return false;
    const pg::OpenRelation table(table_, NoLock);
    TupleTableSlot* whole = pg::make_slot(pg::live_columns(table.get()));
    for (const int sign : {-1, 1}) {
      for (const Overlay::Row& change : sign < 0 ? overlay_->removed() : overlay_->added()) {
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
        for (int64 copy = 0; copy < change.copies; ++copy) visit(row);
      }
    }
    return true;
  }

 private:
  std::unique_ptr<ChangeSource> captured_;
  Oid table_;
  capture::Columns columns_;
  std::shared_ptr<const Overlay> overlay_;
};

}  // namespace

Backlog::Backlog(refresh::Compiled& compiled, const EState* reader, bool despite_withdrawals)
    : compiled_(compiled),
      state_(state::find_state_on(compiled.definition.table, GetActiveSnapshot())
                 .value_or(state::State{compiled.definition.table})) {
  for (const delta::Stage& stage : compiled.plan().stages) {
    if (stage.is_recomputed()) throw Unfoldable("it is recomputed because of " + stage.why);
  }
  require_sound_stages();
  for (const auto& source : compiled.plan().captured)
    look_at_source(source.first, reader, despite_withdrawals);
}

void Backlog::require_sound_stages() {
  if (refresh::StoredRows::is_in_hand(state_.table)) throw Unfoldable("it is being refreshed");
  if (state_.gap) refuse(*state_.gap);
  if (!state_.frontier) refuse({Gap::NoState});
  if (state_.unlogged && RecoveryInProgress()) throw Unfoldable("a standby cannot read its unlogged stages");
  if (state_.queued_timestamp != 0) throw Unfoldable("a progressive refresh is unfinished");
  if (!refresh::locate_stages(compiled_)) throw Unfoldable("a stage is locked or needs repair");
  if (const auto gap = refresh::find_gap(compiled_, state_)) refuse(*gap);
  // find_gap() has excused a changed digest by the latest versions, which our snapshot must see too.
  if ((state_.recorded != compiled_.dependencies->digest() ||
       state_.implicit != compiled_.analysis.implicit.digest()) &&
      !state::dependencies_remembered_on(state_.table, GetActiveSnapshot()))
    throw Unfoldable("something that it uses was altered after the snapshot");
  if (state_.layout != compiled_.layout) refuse({Gap::PlanChanged});
  if (refresh::is_subscribed(state_.table)) refuse({Gap::Subscribed});
  for (const Oid table : compiled_.stage_tables) {
    if (is_altered_since(table, GetActiveSnapshot())) throw Unfoldable("it was altered after the snapshot");
  }
}

bool Backlog::is_covered(capture::SourceId source, const std::optional<capture::Capture>& capture) const {
  const capture::Columns& columns = compiled_.needs.at(source);
  return capture && state_.frontier && capture::is_started(capture, columns) &&
         capture->covers(columns, *state_.frontier);
}

void Backlog::look_at_source(int number, const EState* reader, bool despite_withdrawals) {
  const capture::SourceId source = compiled_.analysis.sources[number];
  const bool has_written = GetTopTransactionIdIfAny() != InvalidTransactionId;
  for (const Oid table : has_written ? refresh::write_targets(source) : std::vector<Oid>{}) {
    if (refresh::is_being_written(table, times_opened_by(reader, table)) ||
        refresh::has_changes_in_flight(table))
      throw Unfoldable("a running statement writes " + pg::relation_name(table));
  }
  const auto capture = capture::find_capture(source);
  if (!capture || !state_.frontier || !is_covered(source, capture))
    refuse(catalog::gap_in(source.relid, Gap::NotCaptured));
  const auto partitions = compiled_.dependencies->partitions_of(source.relid, source.only);
  auto changes = changes::open_changes(
      {*capture, compiled_.needs.at(source), *state_.frontier, state_.table, partitions});
  // The list of partitions that it compares with is that of the latest state, which need not be ours.
  if ((!changes->withdrawals().empty() && !despite_withdrawals) ||
      (partitions && !changes::remembered_on(state_.table, source.relid, GetActiveSnapshot())))
    throw Unfoldable(fmt::format("the partitions of {} have changed", pg::relation_name(source.relid)));
  const capture::Pending pending = changes->pending();
  if (pending.gap) refuse(*pending.gap);
  if (pending.rows == 0) return;
  sources_.emplace(number, std::move(changes));
  changes_ += pending.rows;
  is_long_ = is_long_ || refresh::changed_share(source, pending.rows) >= kLongShare;
}

void Backlog::add_upstream(int source, std::shared_ptr<const Overlay> overlay) {
  if (overlay->empty()) return;
  const Oid table = compiled_.analysis.sources[source].relid;
  if (breaks_not_null(table, *overlay))
    throw Unfoldable(
        fmt::format("the current rows of {} break a NOT NULL constraint", pg::relation_name(table)));
  changes_ += std::ssize(overlay->added()) + std::ssize(overlay->removed());
  std::unique_ptr<changes::ChangeSource>& changes = sources_[source];
  changes = std::make_unique<UpstreamChanges>(std::move(changes), table, compiled_.plan().captured.at(source),
                                              std::move(overlay));
}

// Buffers keep what the latest frontier has not seen. An earlier frontier is safe until one is recycled.
void Backlog::require_retained() const {
  const auto latest = state::find_state(state_.table);
  const bool is_latest = latest && latest->frontier == state_.frontier;
  const auto is_kept = [&](capture::SourceId source) {
    return is_latest ? is_covered(source, capture::find_capture(source))
                     : capture::untouched_since(source, GetActiveSnapshot()) &&
                           capture::untouched_since(capture::kIntake, GetActiveSnapshot());
  };
  if (!std::ranges::all_of(compiled_.needs, [&](const auto& need) { return is_kept(need.first); }))
    throw Unfoldable("change buffers were recycled after the snapshot");
  if (!refresh::has_current_partitions(compiled_)) throw Unfoldable("partitions changed during the read");
}

}  // namespace pg_trickle::immediate
