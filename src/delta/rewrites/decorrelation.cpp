// A correlated aggregate that is tied by equalities becomes a lookup in a grouped stage, so that a change to
// one of its rows does not read the others again. Such a stage, or one that is joined by its key, may keep
// only the groups that the rest of the query asks for.
#include <algorithm>
#include <utility>

#include "pg_trickle/delta/accumulators.hpp"
#include "pg_trickle/delta/correlation.hpp"
#include "pg_trickle/delta/keys.hpp"
#include "pg_trickle/delta/rewrite.hpp"

namespace pg_trickle::delta {
namespace {

bool selects(const Node* node) {
  const auto* lookup = node->as<Lookup>();
  return (node->is<Filter>() && !node->as<Filter>()->condition.equates) ||
         (lookup != nullptr && lookup->kind <= Lookup::Anti);
}

// The smallest part of the outer query that has all values of `columns` and leaves some rows out; null if
// none does.
Rel selective_part(const Rel& rel, const ColumnSet& columns) {
  const bool passes = rel->is<Filter, Map, Join>() || depends_on_right(*rel);
  for (size_t side = 0; passes && side < (rel->is<Join>() ? 2 : 1); ++side) {
    const Rel& input = rel->inputs[side];
    // All of a table's conditions go together.
    if (!std::ranges::includes(input->columns, columns) || (scan_under(rel) != nullptr && rel->free.empty()))
      continue;
    if (Rel part = selective_part(input, columns)) return part;
  }
  const std::vector<const Node*> all = nodes(rel);
  const auto costly = [](const Node* node) {
    // A copy of a list might be in another order.
    const bool lists = node->is<Lookup>() && node->as<Lookup>()->kind == Lookup::Array;
    return lists || node->shape == Shape::Blocking || node->is<BoundTest>();
  };
  return rel->free.empty() && !rel->is<Join>() && std::ranges::any_of(all, selects) &&
                 std::ranges::none_of(all, costly) && is_stable(rel)
             ? rel
             : nullptr;
}

// The rows whose keys `part` has as its outer columns.
Rel asked_for(Query& query, const Correlated& inner, const Rel& part) {
  const ColumnList outer = list_of(set_of(inner.outer));
  const Union asked{outer, {query.add_copies(outer)}};
  Rel rows = make(Join{}, {inner.rows, rename(make(Aggregate{outer, {}}, {part}), outer, asked.branches[0])});
  for (size_t i = 0; i < inner.keys.size(); ++i) {
    const ColumnId value = asked.in_branch(asked.branches[0], {inner.outer[i]})[0];
    Expr tie = sql("{}{} {} {}{}", inner.keys[i], query.type(inner.keys[i]).compare_as,
                   query.type(value).equals, value, query.type(value).compare_as);
    tie.equates = {inner.keys[i], value};
    tie.sought = tie.uses;
    rows = filter(rows, {tie});
  }
  return rows;
}

// Only the groups that some outer row asks for, where those are likely to be few.
Rel wanted_rows(Query& query, const Correlated& inner, const Aggregate& aggregate, const Binders& binders) {
  const ColumnList outer = list_of(set_of(inner.outer));
  const auto binder = std::find_if(binders.rbegin(), binders.rend(),
                                   [&](Rel* rows) { return std::ranges::includes((*rows)->columns, outer); });
  const Rel part = binder != binders.rend() ? selective_part(**binder, set_of(outer)) : nullptr;
  // An ordered probe of a table would need a copy of the join.
  const bool probes = scan_under(inner.rows) != nullptr &&
                      std::ranges::any_of(aggregate.calls, [](const AggregateCall& call) {
                        return call.is_extreme() || call.kind == AggregateCall::Percentile;
                      });
  if (!part || probes) return inner.rows;
  return asked_for(query, inner, part);
}

bool is_worth_grouping(const Query& query, const Aggregate& aggregate, const Correlated& inner) {
  const auto keeps_state = [](const AggregateCall& call) {
    // An aggregate that combines states need not give NULL for no rows.
    return call.kind != AggregateCall::Other && !call.combines() && call.call.unstable.empty();
  };
  const auto key = source_key(query, inner.rows);
  // Extremes alone are an ordered probe where they stand.
  const bool probes = scan_under(inner.rows) != nullptr && aggregate.keys.empty() &&
                      std::ranges::all_of(aggregate.calls, &AggregateCall::is_extreme);
  return inner.only_equalities() && !inner.keys.empty() &&
         std::ranges::all_of(aggregate.calls, keeps_state) && !probes &&
         !(key && std::ranges::includes(set_of(inner.keys), set_of(*key))) &&
         std::ranges::none_of(inner.keys, [&](ColumnId column) { return query.type(column).equals.empty(); });
}

// Where `key` is that of extremes over a join, which needs a stored copy, leaves out the groups that are not
// among the values of `outer` in `part`.
Rel with_asked_groups(Query& query, const Rel& rel, ColumnId key, const Rel& part, ColumnId outer) {
  if (!rel->free.empty()) return rel;
  if (const auto* aggregate = rel->as<Aggregate>()) {
    const Rel& rows = rel->inputs[0];
    Rel join = rows;
    while (join->is<Filter, Map>()) join = join->inputs[0];
    const bool stores_join =
        join->is<Join>() && std::ranges::any_of(aggregate->calls, &AggregateCall::is_extreme);
    return stores_join && std::ranges::count(aggregate->keys, key) > 0
               ? with_input(*rel, 0, asked_for(query, {rows, {}, {key}, {outer}}, part))
               : rel;
  }
  if (const auto* names = rel->as<Union>(); names != nullptr && rel->inputs.size() == 1) {
    key = names->in_branch(names->branches[0], {key}).at(0);
  } else if (!rel->is<Filter, Map, Join>()) {
    return rel;
  }
  for (size_t i = 0; i < rel->inputs.size(); ++i) {
    if (rel->inputs[i]->columns.contains(key))
      return with_input(*rel, i, with_asked_groups(query, rel->inputs[i], key, part, outer));
  }
  return rel;
}

}  // namespace

Rel restrict_extremes(Query& query, const Rel& root) {
  return transform(root, [&](const Rel& node) {
    const auto* where = node->as<Filter>();
    if (where == nullptr || !where->condition.equates || !node->free.empty()) return node;
    Rel rows = node->inputs[0];
    const auto [a, b] = *where->condition.equates;
    for (const auto& [key, outer] : {std::pair(a, b), std::pair(b, a)}) {
      const Rel part = selective_part(rows, {outer});
      if (part && source_under(part) && source_key(query, part) == ColumnList{outer})
        rows = with_asked_groups(query, rows, key, part, outer);
    }
    return with_input(*node, 0, rows);
  });
}

Rel decorrelate_aggregates(Query& query, const Rel& root) {
  return transform_with_binders(root, [&](const Rel& node, const Binders& binders) {
    const auto* aggregate = node->as<Aggregate>();
    const auto inner =
        aggregate != nullptr && !node->free.empty() ? as_correlated(node->inputs[0]) : std::nullopt;
    if (!inner || !(uses(node->op) - inner->rows->columns).empty() ||
        !is_worth_grouping(query, *aggregate, *inner))
      return node;
    Aggregate grouped{list_of(set_of(inner->keys + aggregate->keys)), aggregate->calls};
    const Rel rows = wanted_rows(query, *inner, *aggregate, binders);
    const ColumnList shown = list_of(node->columns);
    if (!aggregate->keys.empty())
      return rename(filter(make(grouped, {rows}), inner->conditions), shown, shown);
    // Without keys of its own it has a row even where there is no group.
    Aggregate of_group;
    for (AggregateCall& call : grouped.calls) {
      const ColumnId result = std::exchange(call.column, query.add_copies({call.column})[0]);
      of_group.calls.push_back({result, sql(call.is_count() ? "coalesce(pgtrickle_store.any_value({}), 0)"
                                                            : "pgtrickle_store.any_value({})",
                                            call.column)});
    }
    return make(of_group, {filter(make(grouped, {rows}), inner->conditions)});
  });
}

}  // namespace pg_trickle::delta
