#include "pg_trickle/frozen/freezing.hpp"

#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/frozen/erasures.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/merger.hpp"

namespace pg_trickle::frozen {

// Where rows are shadowed, it holds the delta back until it is known which.
class Freezing::SettlingSink final : public refresh::DeltaSink {
 public:
  SettlingSink(Freezing& freezing, std::unique_ptr<DeltaSink> next)
      : freezing_(freezing), next_(std::move(next)) {
    if (freezing.survey_.shadows)
      holder_.emplace(held_.emplace(freezing.past_.table, "held", Rows::Extra{{"w", INT4OID}}), nullptr);
  }

  void take(std::span<refresh::Netter::Version> versions) override {
    holder_ ? holder_->take(versions) : next_->take(versions);
  }

  std::optional<catalog::RowCounts> finish() override {
    if (held_ || freezing_.settles(freezing_.last_))
      Settlement(freezing_.survey_, nullptr).apply(held_ ? &*held_ : nullptr, *next_);
    return next_->finish();
  }

 private:
  Freezing& freezing_;
  std::unique_ptr<DeltaSink> next_;
  std::optional<Rows> held_;
  std::optional<refresh::KeepingSink> holder_;
};

std::unique_ptr<Freezing> Freezing::of(Compiled& compiled, bool advance) {
  if (compiled.definition.frozen_where.empty()) return nullptr;
  const refresh::AsOwner owner(compiled.definition);
  return std::make_unique<Freezing>(compiled, advance);
}

Freezing::Freezing(Compiled& compiled, bool advance)
    : compiled_(compiled),
      past_(compiled),
      survey_(past_, advance),
      lineage_(refresh::restriction_to(compiled.plan(), past_.keys.condition).lineage) {}

Restriction Freezing::frozen_in(const Periods& periods) const {
  return {lineage_, past_.keys.frozen_in(periods).predicate};
}

bool Freezing::settles(size_t stage) const {
  return stage == last_ &&
         (survey_.guessed || survey_.derived || past_.has_closings() || survey_.closes_by_state());
}

std::optional<Restriction> Freezing::begin_recompute(size_t stage) {
  if (!compiled_.plan().stages[stage].inputs.empty()) survey_.note_recompute();
  Restriction live = frozen_in(survey_.left_alone());
  if (!has_frozen_rows() || !live.reaches(stage)) return std::nullopt;
  live.predicate = [frozen = live.predicate](const auto& keys) { return refresh::is_outside(frozen(keys)); };
  const analyze::FrozenWhere& condition = past_.keys.condition;
  if (condition.is_threshold() && survey_.period.from != 0)
    live.bounds = bounds_at(refresh::edges_of(compiled_.analysis, condition.at(survey_.period.from)), ">=");
  for (delta::Expr& bound : live.bounds) bound = delta::sql("{} OR {} IS NULL", bound, *bound.uses.begin());
  return live;
}

// A filtered delta has the changes that came to the partition in time.
void Freezing::spare_from_withdrawal(size_t stage, Restriction& withdrawn) const {
  const delta::Expr frozen = frozen_in(survey_.left_alone() + Periods{survey_.filtered}).on_stage(stage);
  withdrawn.predicate = [frozen, rows = withdrawn.predicate](const ColumnList& keys) {
    return delta::all_of({rows(keys), refresh::is_outside(frozen)});
  };
}

std::unique_ptr<refresh::DeltaSink> Freezing::around(size_t stage, std::unique_ptr<refresh::DeltaSink> sink) {
  const Restriction frozen = frozen_in(survey_.left_alone());
  if (!has_frozen_rows() || !frozen.reaches(stage)) return sink;
  if (stage == last_) sink = std::make_unique<SettlingSink>(*this, std::move(sink));
  auto restricted = std::make_unique<refresh::RestrictedSink>(compiled_, stage, frozen, std::move(sink));
  restricted->on_drop = [this] { survey_.undisturbed = false; };
  return restricted;
}

void Freezing::forget() {
  const refresh::AsOwner owner(compiled_.definition);
  const pg::SpiConnection connection;
  PG(CommandCounterIncrement());
  const pg::UseSnapshot with_changes(GetActiveSnapshot());
  PG(UpdateActiveSnapshotCommandId());
  Restriction frozen = frozen_in({up_to(survey_.period.to)});
  frozen.has_source_rows = false;
  for (size_t stage = 0; stage < last_; ++stage) {
    if (!frozen.reaches(stage)) continue;
    refresh::Merger merger(compiled_, stage);
    open_recompute(compiled_, stage, frozen)->net(merger);
    merger.finish();
  }
}

void Freezing::finish(bool tidy) {
  // Forgetting reads the stages, and state that lingers does no harm.
  constexpr int64 kForgetEvery = USECS_PER_MINUTE;
  const Oid table = compiled_.definition.table;
  Assert(survey_.is_refresh && pg::holds(pg::Lock::Refresh, table));
  const auto [from, to] = survey_.period;
  if (!advances()) return;
  if (from == 0) ErasureLog(compiled_.definition).begin_use();
  if (tidy || to / kForgetEvery != from / kForgetEvery) forget();
  catalog::advance_watermark(table, to);
  if (survey_.doubted) catalog::note_doubt(table, survey_.doubted.from, survey_.doubted.to);
}

}  // namespace pg_trickle::frozen
