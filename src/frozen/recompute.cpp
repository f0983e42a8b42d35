// Derives frozen rows again, from the source rows that are still there.
#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/frozen/freezing.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/merger.hpp"

namespace pg_trickle::frozen {
namespace {

// What follows from any one of the alternatives, for each source that all of them bound.
delta::Exprs bounds_of_any(const std::vector<delta::Exprs>& alternatives) {
  std::map<delta::ColumnSet, delta::Exprs> ranges;
  for (const delta::Exprs& bounds : alternatives) {
    std::map<delta::ColumnSet, delta::Exprs> by_column;
    for (const delta::Expr& bound : bounds) by_column[bound.uses].push_back(bound);
    for (const auto& [column, tests] : by_column) ranges[column].push_back(delta::all_of(tests));
  }
  delta::Exprs found;
  for (const auto& range : ranges) {
    if (range.second.size() == alternatives.size())
      found.push_back(delta::sql("({})", delta::any_of(range.second)));
  }
  return found;
}

// What the source rows behind the chosen ones meet. Only a column that a row cannot change will do.
delta::Exprs bounds_of(const Keys& keys, const analyze::Condition& chosen) {
  const auto [lower, upper] = chosen.thresholds();
  delta::Exprs found;
  for (const auto* thresholds : {&lower, &upper}) {
    for (const analyze::Condition& threshold : *thresholds) {
      const int position = threshold.positions()[0];
      if (std::ranges::count(keys.condition.positions(), position) > 0 &&
          (keys.is_row_wise() || std::ranges::count(keys.identity(), position) > 0))
        found = found + refresh::bounds_at(keys.analysis, threshold, thresholds == &lower ? ">=" : "<");
    }
  }
  for (const std::vector<analyze::Condition>& choice : chosen.choices()) {
    std::vector<delta::Exprs> alternatives;
    alternatives.reserve(choice.size());
    for (const analyze::Condition& alternative : choice) alternatives.push_back(bounds_of(keys, alternative));
    found = found + bounds_of_any(alternatives);
  }
  return found;
}

// The rows that a query would have without HAVING, LIMIT, DISTINCT ON or a test of a window's result: those
// that still have source rows.
class Contenders {
 public:
  explicit Contenders(const Rel& query) : rows_(widen(query)) {}
  // Null if the query turns none away.
  [[nodiscard]] Rel rows() const { return has_losers_ ? rows_ : nullptr; }

 private:
  [[nodiscard]] bool uses_result(const delta::Expr& value) const {
    return std::ranges::any_of(value.uses, [&](delta::ColumnId column) { return results_.contains(column); });
  }

  void note_results(const delta::Operator& op) {
    const auto note_calls = [&](const auto& calls) {
      for (const auto& call : calls) results_.insert(call.column);
    };
    const auto note = [&](delta::ColumnId column, const delta::Expr& value) {
      if (uses_result(value)) results_.insert(column);
    };
    std::visit(
        delta::Match{[&](const delta::Aggregate& groups) { note_calls(groups.calls); },
                     [&](const delta::Window& window) { note_calls(window.calls); },
                     [&](const delta::BoundTest& test) { note(test.column, delta::reference(test.operand)); },
                     [&](const delta::Map& map) {
                       for (const auto& [column, value] : map.columns) note(column, value);
                     },
                     [&](const delta::Union& all) {
                       for (const ColumnList& branch : all.branches) {
                         for (size_t i = 0; i < branch.size(); ++i)
                           note(all.columns[i], delta::reference(branch[i]));
                       }
                     },
                     [](const auto&) {}},
        op);
  }

  // What goes into a group, and what a row looks up, stay as they are.
  Rel widen(const Rel& rel) {
    std::vector<Rel> inputs = rel->inputs;
    for (size_t i = 0; i < inputs.size() && !rel->is<delta::Aggregate, delta::Recursive, delta::Shared>();
         ++i) {
      if (i == 0 || rel->is<delta::Join, delta::Union>()) inputs[i] = widen(inputs[i]);
    }
    note_results(rel->op);
    const auto* test = rel->as<delta::Filter>();
    const auto* order = rel->as<delta::Order>();
    if (test != nullptr ? !uses_result(test->condition) : order == nullptr || !makes_groups(*rel))
      return inputs == rel->inputs ? rel : make(rel->op, inputs);
    has_losers_ = true;
    if (order == nullptr || !order->top || !order->top->rank) return inputs[0];
    results_.insert(*order->top->rank);
    return make(delta::Map{{{*order->top->rank, {"1::pg_catalog.int8"}}}}, inputs);
  }

  delta::ColumnSet results_;  // of groups and windows
  bool has_losers_ = false;
  Rel rows_;
};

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
  // A row that the query now turns away goes, or a top would keep it beside the one that has overtaken it.
  if (const Rel contenders = keys.result_key ? Contenders(past.derive(frozen)).rows() : nullptr) {
    const Rel others = table.lacking(filter(make(stored), replaced + delta::Exprs{is_chosen}), key, fresh);
    table.builder().remove(table.having(others, key, contenders), stored);
  }
  refresh::Merger merger(compiled, compiled.plan().stages.size() - 1);
  table.apply(merger);
  const catalog::RowCounts counts = merger.finish().value_or(catalog::RowCounts{});
  // A changed row can be one that goes and one that comes.
  return counts.updated + std::max(counts.inserted, counts.deleted);
}

}  // namespace pg_trickle::frozen
