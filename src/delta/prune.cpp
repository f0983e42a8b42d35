#include "pg_trickle/delta/rewrite.hpp"

#include <algorithm>
#include <utility>

namespace pg_trickle::delta {
namespace {

Union prune_union(const Union& all, const ColumnSet& needed) {
  Union kept{{}, std::vector<ColumnList>(all.branches.size())};
  for (size_t position = 0; position < all.columns.size(); ++position) {
    if (!needed.contains(all.columns[position])) continue;
    kept.columns.push_back(all.columns[position]);
    for (size_t branch = 0; branch < all.branches.size(); ++branch) {
      kept.branches[branch].push_back(all.branches[branch][position]);
    }
  }
  return kept;
}

// False when nothing is left for the operator to do.
bool narrow(Operator& op, const ColumnSet& needed) {
  const auto keep_needed = [&](auto& items) {
    std::erase_if(items, [&](const auto& item) { return !needed.contains(item.column); });
    return !items.empty();
  };
  return std::visit(
      Match{[&](Scan& o) {
              std::erase_if(o.columns, [&](ColumnId column) { return !needed.contains(column); });
              return true;
            },
            [&](Union& o) {
              o = prune_union(o, needed);
              return true;
            },
            [&](Aggregate& o) {
              keep_needed(o.calls);
              return true;
            },
            [&](Map& o) { return keep_needed(o.columns); }, [&](Window& o) { return keep_needed(o.calls); },
            [&](BoundTest& o) { return needed.contains(o.column); },
            [&](Lookup& o) { return o.kind <= Lookup::Anti || needed.contains(o.column); },
            [](auto&) { return true; }},
      op);
}

// For each Shared node, the columns that its readers so far need, and its rows with those.
struct SharedNeeds {
  std::map<Rel, ColumnSet> columns;
  std::map<Rel, Rel> pruned;
};

Rel prune(const Rel& rel, const ColumnSet& needed, SharedNeeds& shared) {
  if (rel->is<Shared>()) {
    ColumnSet& wanted = shared.columns[rel];
    if (!shared.pruned.contains(rel) || !std::ranges::includes(wanted, needed))
      shared.pruned[rel] = make(Shared{}, {prune(rel->inputs[0], wanted = wanted | needed, shared)});
    return shared.pruned[rel];
  }
  Operator op = rel->op;
  if (!narrow(op, needed)) return prune(rel->inputs[0], needed, shared);
  const bool hides_inputs = rel->is<Union, Aggregate, Recursive>();
  ColumnSet wanted = hides_inputs ? uses(op) : uses(op) | needed;
  std::vector<Rel> inputs = rel->inputs;
  // Right to left, since a later input may use an earlier one's columns.
  for (size_t i = inputs.size(); i-- > 0;) {
    const bool subquery = i == 1 && (rel->is<Lookup, BoundTest>());
    inputs[i] = prune(inputs[i], (subquery ? uses(op) : wanted) & inputs[i]->columns, shared);
    wanted = std::move(wanted) | inputs[i]->free;
  }
  return make(std::move(op), std::move(inputs));
}

}  // namespace

// The first pass learns what all readers of a Shared node need.
Rel prune(const Rel& rel, const ColumnSet& needed) {
  SharedNeeds shared;
  const Rel pruned = prune(rel, needed, shared);
  return std::exchange(shared.pruned, {}).empty() ? pruned : prune(rel, needed, shared);
}

}  // namespace pg_trickle::delta
