#include "pg_trickle/refresh/guess.hpp"

#include "pg_trickle/delta/part_sql.hpp"

namespace pg_trickle::refresh {
namespace {

using delta::ColumnList;
using delta::Rel;
using delta::operator+;

// The stage whose rows say how many source rows stand behind each value of the keys.
struct Tally {
  size_t stage;
  ColumnList keys;
  delta::Expr count;
};

bool is_aggregate(const delta::Stage& stage) { return stage.body->as<delta::Aggregate>() != nullptr; }

std::optional<Tally> find_tally(Past& past, const ColumnList& keys, bool has_stages) {
  const delta::Plan& plan = past.plan();
  const size_t last = plan.stages.size() - 1;
  if (std::ranges::any_of(plan.stages, &delta::Stage::is_recomputed)) return std::nullopt;
  if (std::ranges::none_of(plan.stages, is_aggregate)) return Tally{last, keys, {"1"}};
  for (const auto& [number, own_keys] : trace_keys(plan, keys).stages) {
    const auto index = static_cast<size_t>(number);
    const delta::Stage& stage = plan.stages[index];
    if (!is_aggregate(stage) || past.keys().in_stage(index) == nullptr || (index != last && !has_stages))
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

Rel stored_in(Past& past, delta::Builder& builder, size_t stage, Period period) {
  const delta::Stored rows{static_cast<int>(stage), past.plan().stages[stage].columns, builder.fresh()};
  return filter(make(rows), {past.keys().frozen_in(period, *past.keys().in_stage(stage))});
}

// The keys for which the recomputed rows win. A stage may have forgotten the count of a stored row.
Rel winners(Past& past, delta::Builder& builder, const Tally& tally, Period period, bool ties) {
  Rel old_rows = stored_in(past, builder, tally.stage, period);
  Rel new_rows = make(delta::Named{"counted", past.plan().stages[tally.stage].columns});
  const ColumnList taken{builder.compute(old_rows, delta::sql("-{}", tally.count))};
  const ColumnList given{builder.compute(new_rows, tally.count)};
  const Rel both =
      make(delta::Union{tally.keys + given, {tally.keys + taken, tally.keys + given}}, {old_rows, new_rows});
  const delta::ColumnId wins = builder.fresh();
  const delta::Expr call = delta::sql("min({0}) < 0 AND sum({0}) {1} 0", given[0], ties ? ">=" : ">");
  return filter(make(delta::Aggregate{tally.keys, {{wins, call}}}, {both}), {delta::reference(wins)});
}

}  // namespace

bool guess_frozen_rows(Past& past, Period period, Evidence evidence, pg::RowStore& to) {
  const delta::Plan& plan = past.plan();
  const size_t last = plan.stages.size() - 1;
  const delta::Stage& table = plan.stages[last];
  // A window's rows are right only together.
  const ColumnList& conditioned = *past.keys().in_stage(last);
  ColumnList keys = delta::comparable(plan, past.identity());
  if (!past.is_row_wise()) {
    const ColumnList own = std::ranges::any_of(plan.stages, is_aggregate) ? keys : ColumnList{};
    keys = delta::list_of(delta::operator|(delta::set_of(own), delta::set_of(conditioned)));
  }
  const auto tally = find_tally(past, keys, evidence.has_stages);
  const auto recomputed = past.as_frozen(last, period);
  const auto counted = tally && tally->stage != last ? past.as_frozen(tally->stage, period) : nullptr;
  recomputed->publish("recomputed");
  (counted ? counted : recomputed)->publish("counted");
  const Rel fresh = make(delta::Named{"recomputed", table.columns});
  const auto chosen = [&](delta::Builder& builder) {
    Rel kept = stored_in(past, builder, last, period);
    if (tally)
      kept = lacking(builder, kept, keys, winners(past, builder, *tally, period, evidence.prefers_new),
                     tally->keys);
    kept = make(builder.with("kept", kept, table.columns));
    return make(delta::Union{table.columns, {table.columns, table.columns}},
                {kept, lacking(builder, fresh, keys, kept, keys)});
  };
  delta::Builder builder(plan, table, table.inputs);
  const auto digest = [&](const Rel& rows) {
    return builder.scalar(rows, delta::sql("sum({})", hash_of(delta::Locator::RowHash, table.columns)));
  };
  const delta::Expr differ =
      delta::sql("{} IS DISTINCT FROM {}", digest(fresh), digest(stored_in(past, builder, last, period)));
  bool differs = false;
  past.run("SELECT " + differ.sql, [&](TupleTableSlot* row) { differs = DatumGetBool(row->tts_values[0]); });
  past.add(chosen, to);
  return differs;
}

}  // namespace pg_trickle::refresh
