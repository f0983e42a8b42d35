#include "pg_trickle/delta/correlation.hpp"

#include <algorithm>
#include <map>

#include "pg_trickle/delta/indexes.hpp"
#include "pg_trickle/delta/keys.hpp"

namespace pg_trickle::delta {
namespace {

// The orders in which the operator takes its first rows; none if it needs them all.
std::vector<SortKeys> orders_taken(const Node& node) {
  if (const auto* order = node.as<Order>(); order != nullptr && order->keys.empty() && order->top)
    return {order->sort};
  const auto* aggregate = node.as<Aggregate>();
  if (aggregate == nullptr || !aggregate->keys.empty() ||
      !std::ranges::all_of(aggregate->calls, &AggregateCall::is_extreme))
    return {};
  std::vector<SortKeys> orders;
  for (const AggregateCall& call : aggregate->calls)
    orders.push_back({{call.arguments[0], call.kind == AggregateCall::Greatest}});
  return orders;
}

}  // namespace

std::optional<Correlated> as_correlated(const Rel& rel) {
  Correlated found{rel, {}, {}, {}};
  for (; !found.rows->free.empty(); found.rows = found.rows->inputs[0]) {
    const auto* filter = found.rows->as<Filter>();
    if (filter == nullptr) return std::nullopt;
    found.conditions.push_back(filter->condition);
  }
  for (const Expr& condition : found.conditions) {
    if (!condition.equates) continue;
    auto [inner, outer] = *condition.equates;
    if (!found.rows->columns.contains(inner)) std::swap(inner, outer);
    if (!found.rows->columns.contains(inner) || found.rows->columns.contains(outer) ||
        std::ranges::count(found.keys, inner) > 0)
      continue;
    found.keys.push_back(inner);
    found.outer.push_back(outer);
  }
  return found;
}

std::optional<NearestRows> nearest_row_search(const Query& query, const Rel& rel) {
  const std::vector<SortKeys> orders = orders_taken(*rel);
  const auto input = orders.size() == 1 && !orders[0].empty() ? as_correlated(rel->inputs[0]) : std::nullopt;
  if (!input || input->conditions.size() != input->keys.size() + 1 || input->rows->shape != Shape::Linear ||
      !(uses(rel->op) - input->rows->columns).empty())
    return std::nullopt;
  const SortKey& order = orders[0][0];
  const int64_t count = rel->is<Order>() ? rel->as<Order>()->top.value_or(Top{}).count : 1;
  for (const Expr& condition : input->conditions) {
    if (!condition.orders || !order.by_operator.empty() || count < 1) continue;
    // The nearest rows come first only if the order leads away from the outer value.
    const auto [inner, outer] =
        order.descending ? *condition.orders : std::pair(condition.orders->second, condition.orders->first);
    const bool comparable = query.type(outer).less == query.type(inner).less &&
                            query.type(outer).collate == query.type(inner).collate;
    if (inner == order.column && !input->rows->columns.contains(outer) && comparable)
      return NearestRows{input->rows, input->conditions, input->keys, order, outer, count};
  }
  return std::nullopt;
}

std::vector<Probe> probes_within(const Query& query, const Node& node) {
  std::vector<Probe> probes;
  for (const SortKeys& order : orders_taken(node)) {
    if (const auto input = as_correlated(node.inputs[0]))
      probes.emplace_back(query, input->rows, input->keys, order, node.is<Aggregate>());
  }
  return probes;
}

bool reads_few_rows(const Plan& plan, const Node& node) {
  const auto input = as_correlated(node.inputs[0]);
  const std::vector<Probe> probes = probes_within(plan.query, node);
  return (input && is_unique(plan, input->rows, set_of(input->keys))) ||
         (!probes.empty() && std::ranges::all_of(probes, &Probe::is_possible));
}

std::vector<Ties> ties_to(const Node& node, const ColumnSet& left) {
  // By the first column of the table that they lead to, as a stand-in for that table.
  std::map<ColumnId, Ties> by_table;
  const std::vector<const Node*> parts = nodes(node.inputs[1]);
  const auto table_of = [&](const ColumnSet& columns) {
    const auto holder = std::find_if(parts.rbegin(), parts.rend(),
                                     [&](const Node* part) { return !(part->columns & columns).empty(); });
    return holder != parts.rend() ? *(*holder)->columns.begin() : -1;
  };
  for (const Node* part : parts + std::vector{&node}) {
    for (const Expr* expr : expressions(part->op)) {
      const ColumnSet own = expr->uses & left;
      if (own.size() != 1 || own == expr->uses) continue;
      Ties& ties = by_table[table_of(expr->uses - left)];
      if (expr->sought.contains(*own.begin()) && std::ranges::count(ties.equal, *own.begin()) == 0)
        ties.equal.push_back(*own.begin());
      if (expr->orders) ties.range = *own.begin();
    }
  }
  std::vector<Ties> found;
  for (auto& entry : by_table) {
    if (entry.second.range && std::ranges::count(entry.second.equal, *entry.second.range) > 0)
      entry.second.range.reset();
    found.push_back(entry.second);
  }
  return found;
}

void index_range(Plan& plan, const Rel& rows, const ColumnList& equal, ColumnId range) {
  for (const Node* node : nodes(rows)) {
    const auto* scan = node->as<Scan>();
    if (scan == nullptr || !node->columns.contains(range)) continue;
    const ColumnList own = list_of(set_of(equal) & node->columns);
    if (scan->input.kind == Input::Stage) {
      index_stage(plan.query, plan.stages[scan->input.index], own, range);
    } else {
      plan.source_lookups.insert({.source = scan->input.index,
                                  .equal = own,
                                  .order = {{range}},
                                  .any_null_order = true,
                                  .is_range = true});
    }
  }
}

}  // namespace pg_trickle::delta
