// A bound on a rank needs only each partition's first rows, so a top takes those and ranks them. The
// window's other calls see no more rows than that.
#include <algorithm>

#include "pg_trickle/delta/rewrite.hpp"

namespace pg_trickle::delta {
namespace {

// A rank depends only on the rows that come before, so all of the calls must be ranks of the one order.
Rel with_bound(const Rel& rel, ColumnId rank, int64_t bound) {
  const auto* window = rel->as<Window>();
  if (window == nullptr) {
    if (!rel->is<Filter, Map>()) return rel;
    return make(rel->op, {with_bound(rel->inputs[0], rank, bound)});
  }
  const auto call = std::ranges::find(window->calls, rank, &WindowCall::column);
  const auto ranks = [&](const WindowCall& other) {
    return other.extent >= WindowCall::RowNumber && other.extent <= WindowCall::DenseRank &&
           other.order == call->order;
  };
  if (call == window->calls.end() || !std::ranges::all_of(window->calls, ranks) || !rel->free.empty())
    return rel;
  const Top top{bound, static_cast<Top::Counting>(call->extent - WindowCall::RowNumber), rank};
  const Rel first = make(Order{.sort = call->order, .keys = window->keys, .top = top}, rel->inputs);
  // So few rows are cheaper to rank again than to keep in order.
  Window others = *window;
  std::erase_if(others.calls, [&](const WindowCall& each) { return each.column == rank; });
  for (WindowCall& each : others.calls) each.extent = WindowCall::Partition;
  return others.calls.empty() ? first : make(others, {first});
}

}  // namespace

Rel bound_ranks(const Rel& root) {
  return transform(root, [&](const Rel& node) {
    const auto* where = node->as<Filter>();
    if (where == nullptr || !where->condition.at_most) return node;
    return make(node->op,
                {with_bound(node->inputs[0], *where->condition.uses.begin(), *where->condition.at_most)});
  });
}

}  // namespace pg_trickle::delta
