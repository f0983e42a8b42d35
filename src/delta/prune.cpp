#include "pg_trickle/delta/prune.hpp"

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

}  // namespace

Rel prune(const Rel& rel, const ColumnSet& needed) {
  // Its other readers may need other columns.
  if (rel->as<Shared>() != nullptr) return rel;
  Operator op = rel->op;
  if (!narrow(op, needed)) return prune(rel->inputs[0], needed);
  const bool hides_inputs =
      rel->as<Union>() != nullptr || rel->as<Aggregate>() != nullptr || rel->as<Recursive>() != nullptr;
  ColumnSet wanted = hides_inputs ? uses(op) : uses(op) | needed;
  std::vector<Rel> inputs = rel->inputs;
  // Right to left, since a later input may use an earlier one's columns.
  for (size_t i = inputs.size(); i-- > 0;) {
    const bool subquery = i == 1 && (rel->as<Lookup>() != nullptr || rel->as<BoundTest>() != nullptr);
    inputs[i] = prune(inputs[i], (subquery ? uses(op) : wanted) & inputs[i]->columns);
    wanted = std::move(wanted) | inputs[i]->free;
  }
  return make(std::move(op), std::move(inputs));
}

}  // namespace pg_trickle::delta
