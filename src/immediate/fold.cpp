#include "pg_trickle/immediate/fold.hpp"

#include "pg_trickle/delta/printer.hpp"
#include "pg_trickle/delta/stage_sql.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/freezing.hpp"
#include "pg_trickle/refresh/planning.hpp"
#include "pg_trickle/refresh/row_finder.hpp"
#include "pg_trickle/refresh/screen.hpp"
#include "pg_trickle/refresh/source_delta.hpp"
#include "pg_trickle/refresh/statements.hpp"
#include "pg_trickle/refresh/stored_rows.hpp"

namespace pg_trickle::immediate {
namespace {

using delta::Input;

// Every session can be reading at once, so each gets a small part of what a refresh may use.
constexpr int64 kFoldsPerPipeline = 16;

class OverlaySink final : public refresh::DeltaSink {
 public:
  // The rows also go to `passed_on`, unless that is null.
  OverlaySink(Relation table, Oid row_index, Overlay& overlay, pg::RowStore* passed_on, int64 room)
      : finder_(table, row_index, AccessShareLock),
        bare_(PG(MakeSingleTupleTableSlot(pg::live_columns(table), &TTSOpsVirtual))),
        overlay_(overlay),
        passed_on_(passed_on),
        room_(room) {}

  void take(std::span<refresh::Netter::Version> versions) override {
    const int width = bare_->tts_tupleDescriptor->natts;
    for (refresh::Netter::Version& version : versions) {
      if (passed_on_ != nullptr) passed_on_->add(version.row, {refresh::weight_datum(version.weight)});
      ExecClearTuple(bare_);
      std::copy_n(version.row->tts_values, width, bare_->tts_values);
      std::copy_n(version.row->tts_isnull, width, bare_->tts_isnull);
      MinimalTuple row = PG(ExecCopySlotMinimalTuple(ExecStoreVirtualTuple(bare_)));
      overlay_.put(row, version.weight);
      pfree(row);
      if (version.weight < 0 &&
          !finder_.find(version, [&](ItemPointerData stored) { overlay_.hide(stored); }))
        throw Unfoldable("a row to remove was missing");
      if (overlay_.bytes() > room_) throw Unfoldable("the pending changes alter too many rows");
    }
  }

  std::optional<catalog::RowCounts> finish() override {
    return overlay_.seal() ? std::optional(catalog::RowCounts{}) : std::nullopt;
  }

 private:
  refresh::RowFinder finder_;
  TupleTableSlot* bare_;
  Overlay& overlay_;
  pg::RowStore* passed_on_;
  int64 room_;
};

class Fold : pg::Scope {
 public:
  static inline const Fold* innermost = nullptr;

  explicit Fold(refresh::Compiled& compiled)
      : compiled_(compiled),
        freezing_(refresh::Freezing::of(compiled, false)),
        outer_(std::exchange(innermost, this)),
        was_reading_(compiled.reading) {
    compiled.reading = true;
  }
  ~Fold() {
    innermost = outer_;
    compiled_.reading = was_reading_;
  }

  std::shared_ptr<const Overlay> run(const Backlog& backlog) {
    const delta::Plan& plan = compiled_.plan();
    if (freezing_) {
      refresh::Freezing::Sources sources;
      for (const auto& [number, changes] : backlog.sources()) sources[number] = changes.get();
      freezing_->survey_deltas(sources);
    }
    for (const auto& [number, changes] : backlog.sources()) {
      auto rows =
          refresh::source_delta(*changes, compiled_.analysis.sources[number].relid, plan.captured.at(number))
              .rows;
      if (!rows) throw Unfoldable("the captured changes were incomplete");
      offer({Input::Source, number}, std::move(rows));
    }
    for (size_t stage = 0; stage < plan.stages.size(); ++stage) {
      auto overlay = std::make_shared<Overlay>();
      run_stage(stage, *overlay);
      room_ -= overlay->bytes();
      overlays_[compiled_.stage_tables[stage]] = std::move(overlay);
    }
    return overlays_.at(table());
  }

  [[nodiscard]] bool has_sifted(refresh::Period period) const {
    return freezing_->sifted().from == period.from && freezing_->sifted().to == period.to;
  }

  [[nodiscard]] Oid table() const { return compiled_.definition.table; }

  [[nodiscard]] std::shared_ptr<const Overlay> overlay_of(Oid stage) const {
    const auto found = overlays_.find(stage);
    return found != overlays_.end() ? found->second : nullptr;
  }

 private:
  void offer(Input input, std::unique_ptr<pg::RowStore> rows) {
    if (rows->size() == 0) return;
    rows->publish(delta::delta_name(input));
    deltas_[input] = std::move(rows);
  }

  void run_stage(size_t index, Overlay& overlay) {
    const delta::Plan& plan = compiled_.plan();
    const delta::Stage& stage = plan.stages[index];
    delta::Changed changed = stage.inputs;
    std::erase_if(changed, [&](Input input) { return !deltas_.contains(input); });
    const bool settles = freezing_ && freezing_->settles(index);
    if (changed.empty() && !stage.always) return settles ? collect(index, nullptr, overlay) : void();
    const std::string key = refresh::plan_key(compiled_, index, deltas_);
    if (!stage.rule.traits().has_deltas) {
      const auto sql = [&] { return delta::recompute_sql(plan, stage); };
      refresh::Cursor changes([&] { return compiled_.statement("recompute" + key, sql); }, stage.layout());
      return collect(index, &changes, overlay);
    }
    refresh::Statements statements(compiled_, index, changed, key);
    const std::optional<delta::Variant> variant = statements.prepare();
    if (!variant) throw Unfoldable("that is cheaper than the delta");
    const auto changes = variant->empty() ? nullptr : statements.open_delta(*variant);
    if (changes || settles) collect(index, changes.get(), overlay);
  }

  void collect(size_t index, refresh::Cursor* changes, Overlay& overlay) {
    const pg::OpenRelation table(compiled_.stage_tables[index], NoLock);
    auto passed_on = table->rd_id == this->table() ? nullptr
                                                   : std::make_unique<pg::RowStore>(pg::numbered_columns(
                                                         pg::live_columns(table.get()), {{"w", INT4OID}}));
    const auto sink = refresh::Screen(compiled_, {.freezing = freezing_.get()}, index, refresh::Screen::Delta)
                          .around(std::make_unique<OverlaySink>(table.get(), compiled_.row_indexes[index],
                                                                overlay, passed_on.get(), room_));
    if (changes != nullptr)
      changes->net([&](std::span<refresh::Netter::Version> versions) { sink->take(versions); });
    if (!sink->finish()) throw Unfoldable("a row to remove was missing");
    if (passed_on) offer({Input::Stage, static_cast<int>(index)}, std::move(passed_on));
  }

  refresh::Compiled& compiled_;
  std::unique_ptr<refresh::Freezing> freezing_;
  const Fold* outer_;
  bool was_reading_;
  refresh::Deltas deltas_;
  std::map<Oid, std::shared_ptr<const Overlay>> overlays_;
  int64 room_ = pg::limit_bytes(pg::Component::DeltaPipeline) / kFoldsPerPipeline;
};

}  // namespace

std::shared_ptr<const Overlay> fold(refresh::Compiled& compiled, const Backlog& backlog) {
  const refresh::AsOwner owner(compiled.definition);
  const pg::SpiConnection connection;
  const refresh::OnlyPartitions listed(compiled.dependencies->partitions);
  return Fold(compiled).run(backlog);
}

std::shared_ptr<const Overlay> fold_sifted(refresh::Compiled& compiled, refresh::Period period) {
  std::shared_ptr<const Overlay> sifted;
  if (!period || IsInParallelMode()) return nullptr;
  try {
    const Backlog backlog(compiled, nullptr, true);
    refresh::succeeds([&] {
      const pg::SpiConnection connection;
      const refresh::OnlyPartitions listed(compiled.dependencies->partitions);
      // What an IMMEDIATE source has yet to store may or may not reach a freezing row.
      const refresh::StoredRows upstream(InvalidOid, refresh::sources_followed(compiled));
      Fold folding(compiled);
      if (auto overlay = folding.run(backlog); folding.has_sifted(period)) sifted = std::move(overlay);
    });
    backlog.require_retained();
  } catch (const Unfoldable&) {
    return nullptr;
  }
  return sifted;
}

Oid table_being_folded() { return Fold::innermost != nullptr ? Fold::innermost->table() : InvalidOid; }

[[gnu::hot]] std::shared_ptr<const Overlay> overlay_of_stage(Oid table) {
  return Fold::innermost != nullptr ? Fold::innermost->overlay_of(table) : nullptr;
}

}  // namespace pg_trickle::immediate
