// Derives frozen rows again, from the source rows that are still there.
#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/frozen/freezing.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/merger.hpp"

namespace pg_trickle::frozen {
namespace {

// What the source rows behind the chosen ones meet. Only a column that a row cannot change will do.
delta::Exprs bounds_of(const Keys& keys, const analyze::Condition& chosen) {
  const auto [lower, upper] = chosen.thresholds();
  delta::Exprs found;
  for (const auto* thresholds : {&lower, &upper}) {
    for (const analyze::Condition& threshold : *thresholds) {
      const int position = threshold.positions()[0];
      if (std::ranges::count(keys.condition.positions(), position) > 0 &&
          (keys.is_row_wise() || std::ranges::count(keys.identity(), position) > 0))
        found =
            found + bounds_at(refresh::edges_of(keys.analysis, threshold), thresholds == &lower ? ">=" : "<");
    }
  }
  return found;
}

// Without a key, the rows that agree in the columns of frozen_where are replaced together. Where fewer are
// derived than stored, some have lost their source rows, and all must stay.
Rel without_shrunk_sets(Table& table, const ColumnList& key, const Rel& derived) {
  const auto shrunk = [&] {
    return table.balance(key, derived, table.having(table.stored({}), key, derived), {"1"}, "sum({0}) < 0");
  };
  const ColumnList values = table.keys.comparable(table.keys.all());
  if (table.any(table.lacking(table.having(derived, key, shrunk()), values, table.stored({})))) {
    throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                    "cannot tell which frozen rows to replace, since the stream table has no key",
                    "Among rows that agree in the columns of frozen_where, some have changed and others have "
                    "lost their source rows.",
                    "Leave those rows out of the condition, and correct them with UPDATE.");
  }
  return make(table.builder().with("complete", table.lacking(derived, key, shrunk()), table.columns));
}

}  // namespace

int64 recompute(Compiled& compiled, const analyze::Condition& chosen) {
  Assert(pg::holds(pg::Lock::Refresh, compiled.definition.table));
  const pg::SpiConnection connection;
  const refresh::InContext listed({.partitions = compiled.dependencies->partitions});
  Past past(compiled);
  const Keys& keys = past.keys;
  Table& table = past.table;
  if (!keys.result_key && !std::ranges::includes(keys.condition.positions(), chosen.positions())) {
    throw pg::Error(
        ERRCODE_INVALID_PARAMETER_VALUE,
        "the condition may name only the columns of frozen_where, since the stream table has no key",
        "Nothing would tell which stored row a derived one replaces.",
        "Choose the rows by the columns of frozen_where, or correct them with UPDATE.");
  }
  const ColumnList key = keys.comparable(keys.identity());
  const delta::Expr is_chosen = refresh::restriction_to(keys.plan, chosen).on_stage(keys.last);
  Restriction frozen = keys.frozen_in({up_to(catalog::find_watermark(compiled.definition).value_or(0))});
  frozen.bounds = bounds_of(keys, chosen);
  delta::Exprs replaced{frozen.on_stage(keys.last)};

  Rows derived(table, "derived");
  Rel all = past.derive(frozen);
  if (!keys.result_key || std::ranges::includes(delta::set_of(key), is_chosen.uses)) {
    derived.insert(filter(all, {is_chosen}));
  } else {
    // A row is chosen by its stored values as well.
    all = make(table.builder().with("all", all, table.columns));
    const Rel others = table.having(filter(all, {refresh::is_outside(is_chosen)}), key,
                                    table.stored(replaced + delta::Exprs{is_chosen}));
    derived.insert(united(table.columns, {filter(all, {is_chosen}), others}));
  }

  const Rel fresh = keys.result_key ? derived.read() : without_shrunk_sets(table, key, derived.read());
  if (!keys.result_key) replaced.push_back(is_chosen);
  const delta::Stored stored = table.builder().stored(table.columns);
  table.builder().add(fresh, table.columns);
  table.builder().remove(table.having(filter(make(stored), replaced), key, fresh), stored);
  refresh::Merger merger(compiled, compiled.plan().stages.size() - 1);
  table.apply(merger);
  const catalog::RowCounts counts = merger.finish().value_or(catalog::RowCounts{});
  // A changed row can be one that goes and one that comes.
  return counts.updated + std::max(counts.inserted, counts.deleted);
}

}  // namespace pg_trickle::frozen
