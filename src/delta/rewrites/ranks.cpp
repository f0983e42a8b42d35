// A bound on a rank needs only each partition's first rows, so those are taken first and the window sees no
// others.
#include <algorithm>

#include "pg_trickle/delta/rewrite.hpp"

namespace pg_trickle::delta {
namespace {

// A rank depends only on the rows that come before, so all of the calls must be ranks of the one order.
Rel with_bound(Query& query, const Rel& rel, ColumnId rank, int64_t bound) {
  const auto* window = rel->as<Window>();
  if (window == nullptr) {
    if (!rel->is<Filter, Map>()) return rel;
    return make(rel->op, {with_bound(query, rel->inputs[0], rank, bound)});
  }
  const auto call = std::ranges::find(window->calls, rank, &WindowCall::column);
  const auto ranks = [&](const WindowCall& other) {
    return other.extent >= WindowCall::RowNumber && other.extent <= WindowCall::DenseRank &&
           other.order == call->order;
  };
  if (call == window->calls.end() || !std::ranges::all_of(window->calls, ranks) || !rel->free.empty())
    return rel;
  const Top top{bound, static_cast<Top::Counting>(call->extent - WindowCall::RowNumber),
                query.add_column({})};
  // So few rows are cheaper to rank again than to keep in order.
  Window few = *window;
  for (WindowCall& each : few.calls) each.extent = WindowCall::Partition;
  return make(few, {make(Order{.sort = call->order, .keys = window->keys, .top = top}, rel->inputs)});
}

}  // namespace

Rel bound_ranks(Query& query, const Rel& root) {
  return transform(root, [&](const Rel& node) {
    const auto* where = node->as<Filter>();
    if (where == nullptr || !where->condition.at_most) return node;
    return make(node->op, {with_bound(query, node->inputs[0], *where->condition.uses.begin(),
                                      *where->condition.at_most)});
  });
}

}  // namespace pg_trickle::delta
