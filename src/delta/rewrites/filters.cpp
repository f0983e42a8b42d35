// Puts each condition directly above the table or the join that has its columns, so that a stage stores only
// rows that pass.
#include <algorithm>
#include <map>

#include "pg_trickle/delta/rewrite.hpp"

namespace pg_trickle::delta {
namespace {

Rel pushed(const Expr& condition, const Rel& rel) {
  if (rel->as<Filter>() != nullptr && !rel->free.empty() &&
      std::ranges::includes(rel->columns, condition.uses))
    return make(rel->op, {pushed(condition, rel->inputs[0])});
  const auto fits = [&](size_t input) {
    return rel->inputs[input]->free.empty() &&
           std::ranges::includes(rel->inputs[input]->columns, condition.uses);
  };
  const bool passes = rel->as<Filter>() != nullptr || rel->as<Map>() != nullptr ||
                      rel->as<Join>() != nullptr || rel->as<LeftJoin>() != nullptr ||
                      rel->as<Lookup>() != nullptr || rel->as<BoundTest>() != nullptr;
  const size_t sides = !passes ? 0 : rel->as<Join>() != nullptr ? 2 : 1;
  for (size_t side = 0; side < sides; ++side) {
    if (!fits(side)) continue;
    std::vector<Rel> inputs = rel->inputs;
    inputs[side] = pushed(condition, inputs[side]);
    // Conditions stay in their order, where one may guard the next.
    if (rel->as<Filter>() != nullptr && inputs[side]->as<Filter>() != nullptr &&
        inputs[side]->inputs[0] == rel->inputs[side])
      break;
    return make(rel->op, inputs);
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
