// What becomes of rows that froze during a gap. Retention may have taken their source rows, or inserts may
// have added to them, so each is the stored or the recomputed row, whichever rests on more source rows.
#include "pg_trickle/frozen/settlement.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::frozen {
namespace {

// The stage whose rows say how many source rows stand behind each value of the keys.
struct Tally {
  size_t stage;
  ColumnList keys;
  delta::Expr count;
};

bool is_aggregate(const delta::Stage& stage) { return stage.body->is<delta::Aggregate>(); }

std::optional<Tally> find_tally(const Keys& frozen, const ColumnList& keys, bool has_stages) {
  const delta::Plan& plan = frozen.plan;
  if (std::ranges::any_of(plan.stages, &delta::Stage::is_recomputed)) return std::nullopt;
  if (std::ranges::none_of(plan.stages, is_aggregate)) return Tally{frozen.last, keys, {"1"}};
  for (const auto& [number, own_keys] : trace_keys(plan, keys).stages) {
    const auto index = static_cast<size_t>(number);
    const delta::Stage& stage = plan.stages[index];
    if (!is_aggregate(stage) || !frozen.lineage.stages.contains(number) ||
        (index != frozen.last && !has_stages))
      continue;
    const Rel whole = stage.rule.whole(plan, stage);
    const auto* aggregate = whole->as<delta::Aggregate>();
    for (const delta::AggregateCall& call :
         (aggregate != nullptr ? aggregate : stage.body->as<delta::Aggregate>())->calls) {
      if (call.call.sql.ends_with("count(*)") && std::ranges::count(stage.columns, call.column) > 0)
        return Tally{index, own_keys, delta::reference(call.column)};
    }
  }
  return std::nullopt;
}

}  // namespace

void Settlement::guess() {
  const Period period = survey_.guessed;
  const auto stored_in = [&](size_t stage) {
    const delta::Stored rows{static_cast<int>(stage), keys_.plan.stages[stage].columns,
                             table_.builder().fresh()};
    return filter(make(rows), {keys_.frozen_in({period}).on_stage(stage)});
  };
  // A window's rows are right only together.
  ColumnList key = keys_.comparable(keys_.identity());
  if (!keys_.is_row_wise()) {
    if (std::ranges::none_of(keys_.plan.stages, is_aggregate)) key.clear();
    key = delta::list_of(delta::set_of(key + keys_.lineage.stages.at(static_cast<int>(keys_.last))));
  }
  const bool has_stages = keys_.compiled.definition.mode != catalog::Mode::Full &&
                          (survey_.is_refresh || (!RecoveryInProgress() && locate_stages(keys_.compiled)));
  const auto tally = find_tally(keys_, key, has_stages);
  Rows recomputed(table_, "recomputed");
  past_.add_as_frozen(period, recomputed);
  std::optional<Rows> counted;
  if (tally && tally->stage != keys_.last)
    past_.add_as_frozen(period, counted.emplace(table_, "counted", Rows::Extra{}, tally->stage),
                        tally->stage);

  const auto digest = [&](const Rel& rows) {
    return table_.builder().scalar(rows,
                                   delta::sql("sum({})", hash_of(delta::Locator::RowHash, table_.columns)));
  };
  const delta::Expr differ = delta::sql("SELECT 1 WHERE {} IS DISTINCT FROM {}", digest(recomputed.read()),
                                        digest(stored_in(keys_.last)));
  const bool differs = table_.any(make(delta::Generate{differ, table_.builder().fresh(1)}));
  Rel kept = stored_in(keys_.last);
  if (tally) {
    // A tie goes to the recomputed row, but after a restore. A stage may have forgotten a stored row's count.
    const auto state = state::find_state(keys_.compiled.definition.table);
    const Rel winners = table_.balance(
        tally->keys, counted ? counted->read() : recomputed.read(), stored_in(tally->stage), tally->count,
        state && state->frontier ? "min({0}) < 0 AND sum({0}) >= 0" : "min({0}) < 0 AND sum({0}) > 0");
    kept = table_.lacking(kept, key, winners, &tally->keys);
  }
  kept = make(table_.builder().with("kept", kept, table_.columns));
  settled_.insert(united(table_.columns, {kept, table_.lacking(recomputed.read(), key, kept)}));
  if (differs && survey_.reports_guess) survey_.doubt(period);
}

}  // namespace pg_trickle::frozen
