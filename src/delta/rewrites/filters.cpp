// Puts each condition directly above the table or the join that has its columns, so that a stage stores only
// rows that pass.
#include <algorithm>

#include "pg_trickle/delta/rewrite.hpp"

namespace pg_trickle::delta {
namespace {

Rel pushed(const Expr& condition, const Rel& rel) {
  if (rel->is<Filter>() && !rel->free.empty() && std::ranges::includes(rel->columns, condition.uses))
    return make(rel->op, {pushed(condition, rel->inputs[0])});
  const auto fits = [&](size_t input) {
    return rel->inputs[input]->free.empty() &&
           std::ranges::includes(rel->inputs[input]->columns, condition.uses);
  };
  const bool passes = rel->is<Filter, Map, Join, LeftJoin, Lookup, BoundTest>();
  const size_t sides = !passes ? 0 : rel->is<Join>() ? 2 : 1;
  for (size_t side = 0; side < sides; ++side) {
    if (!fits(side)) continue;
    const Rel below = pushed(condition, rel->inputs[side]);
    // Conditions stay in their order, where one may guard the next.
    if (rel->is<Filter>() && below->is<Filter>() && below->inputs[0] == rel->inputs[side]) break;
    return with_input(*rel, side, below);
  }
  return filter(rel, {condition});
}

}  // namespace

Rel push_filters_down(const Rel& root) {
  return transform(root, [](const Rel& node) {
    const auto* filter = node->as<Filter>();
    const bool movable =
        filter != nullptr && filter->condition.unstable.empty() && !filter->condition.uses.empty();
    return movable ? pushed(filter->condition, node->inputs[0]) : node;
  });
}

}  // namespace pg_trickle::delta
