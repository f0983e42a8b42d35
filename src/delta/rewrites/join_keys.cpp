// A join on an expression, or across types, becomes a join on a column that is computed on its own side. An
// index on the source or on a stage can then serve it, and a stage can store it.
#include <algorithm>
#include <map>

#include "pg_trickle/delta/rewrite.hpp"
#include "pg_trickle/delta/sql.hpp"

namespace pg_trickle::delta {
namespace {

// Computes the key as far down as its columns allow, but above the conditions there. Null if that is also
// where the `other` side's columns are, so that nothing is being joined.
Rel with_key(const Rel& rel, const Computed& key, const ColumnSet& other) {
  const bool joins = rel->is<Join>() || depends_on_right(*rel);
  const bool passes = joins || rel->is<Filter, Map, BoundTest>();
  const bool is_one_table =
      !joins && rel->free.empty() && std::ranges::none_of(nodes(rel), [](const Node* node) {
        return node->is<Join>() || depends_on_right(*node);
      });
  const size_t sides = !passes || is_one_table ? 0 : rel->is<Join>() ? 2 : 1;
  for (size_t side = 0; side < sides; ++side) {
    if (!std::ranges::includes(rel->inputs[side]->columns, key.value.uses)) continue;
    const Rel keyed = with_key(rel->inputs[side], key, other);
    return keyed ? with_input(*rel, side, keyed) : nullptr;
  }
  return (rel->columns & other).empty() ? make(Map{{key}}, {rel}) : nullptr;
}

// The conditions to use in its place, having added to `sides` the columns that they need.
Exprs exposed(const Query& query, const Expr& condition, const Binders& sides) {
  if (!condition.equality) return {condition};
  const auto& keys = condition.equality->sides;
  std::map<Rel*, Rel> changed;
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto side = std::find_if(sides.rbegin(), sides.rend(), [&](Rel* rows) {
      return std::ranges::includes((*rows)->columns, keys[i].value.uses);
    });
    if (side == sides.rend()) return {condition};
    Rel& rows = changed.try_emplace(*side, **side).first->second;
    if (!rows->columns.contains(keys[i].column)) rows = with_key(rows, keys[i], keys[1 - i].value.uses);
    if (!rows) return {condition};
  }
  for (const auto& [side, rows] : changed) *side = rows;
  Exprs conditions{condition.equality->of_columns};
  for (size_t i = 0; i < keys.size(); ++i) {
    const Column& key = query.columns[keys[i].column];
    const bool same_type = key.type.name == query.type(keys[1 - i].column).name;
    if (key.monotone && same_type && keys[i].value.uses.contains(key.monotone->of))
      conditions.push_back(in_range_of(query, keys[i].column, keys[1 - i].column));
  }
  return conditions;
}

}  // namespace

Rel expose_join_keys(Query& query, const Rel& root) {
  return transform_with_binders(root, [&](const Rel& node, const Binders& outer) {
    std::vector<Rel> inputs = node->inputs;
    Binders sides = outer;
    for (Rel& input : inputs) sides.push_back(&input);
    if (const auto* where = node->as<Filter>()) {
      const Exprs conditions = exposed(query, where->condition, sides);
      return filter(inputs[0], conditions);
    }
    if (!node->is<LeftJoin>()) return node;
    LeftJoin join{{}, node->as<LeftJoin>()->marker};
    for (const Expr& condition : node->as<LeftJoin>()->on)
      join.on = std::move(join.on) + exposed(query, condition, sides);
    return make(join, inputs);
  });
}

}  // namespace pg_trickle::delta
