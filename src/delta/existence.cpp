#include "pg_trickle/delta/existence.hpp"

#include <algorithm>

#include "pg_trickle/delta/correlation.hpp"
#include "pg_trickle/delta/indexes.hpp"

namespace pg_trickle::delta {
namespace {

Rel counted_lookup(Lookup lookup, const Rel& left, const Rel& right) {
  lookup.counted = true;
  return make(lookup, {left, right});
}

// The subquery with its ties on top, if it is one table and they are equalities; otherwise null. Counting a
// key's rows in a join could read them all.
Rel countable(const Rel& right) {
  std::optional<Correlated> tied = as_correlated(right);
  if (!tied || tied->keys.empty() || scan_under(tied->rows) == nullptr) return nullptr;
  Exprs ties;
  std::ranges::reverse(tied->conditions);
  for (const Expr& condition : tied->conditions) {
    if (std::ranges::includes(tied->rows->columns, condition.uses)) {
      tied->rows = filter(tied->rows, {condition});
    } else {
      ties.push_back(condition);
    }
  }
  return ties.size() == tied->keys.size() ? filter(tied->rows, ties) : nullptr;
}

// "x IN (SELECT y ...)" asks whether x is among the values, whether there are any, and whether one is NULL.
Rel counted_membership(Query& query, const Lookup& lookup, Rel left, const Rel& right) {
  if (lookup.tests.size() != 3 || !right->free.empty()) return nullptr;
  const Expr& outer_is_null = lookup.tests[1];
  const Expr& inner_is_null = lookup.tests[2];
  if (!std::ranges::includes(left->columns, outer_is_null.uses) ||
      !std::ranges::includes(right->columns, inner_is_null.uses))
    return nullptr;
  Expr same = lookup.tests[0];
  Rel values = right;
  if (const auto equality = same.equality) {
    for (const auto& [rows, key] : {std::pair(&left, equality->sides[0]), {&values, equality->sides[1]}}) {
      if (!(*rows)->columns.contains(key.column)) *rows = make(Map{{key}}, {*rows});
    }
    same = equality->of_columns;
  }
  values = countable(filter(values, {same}));
  if (!values) return nullptr;
  const ColumnList exists = query.add_copies(ColumnList(3, lookup.column));
  left = counted_lookup({Lookup::Exists, exists[0]}, left, values);
  left = counted_lookup({Lookup::Exists, exists[1]}, left, right);
  left = counted_lookup({Lookup::Exists, exists[2]}, left, filter(right, {inner_is_null}));
  const Expr outcome = sql("CASE WHEN {} THEN true WHEN ({}) AND {} OR {} THEN NULL ELSE false END",
                           exists[0], outer_is_null, exists[1], exists[2]);
  return make(Map{{{lookup.column, outcome}}}, {left});
}

bool has_key_index(const Query& query, const Correlated& tied) {
  if (const std::optional<int> source = source_under(tied.rows)) return serves(query, {*source, tied.keys});
  return std::ranges::includes(set_of(scan_under(tied.rows)->columns), set_of(tied.keys));
}

// The keys that have come or gone, and then 1 or -1 for which.
Named flipped_keys(Builder& builder, const Correlated& tied, const Term& changes) {
  const Query& query = builder.plan.query;
  const ColumnList changed = builder.fresh(tied.keys.size());
  const ColumnList net = builder.fresh(1);
  Rel keys = make(Aggregate{tied.keys, {{net[0], sql("sum({})", changes.weights[0])}}}, {changes.rows});
  keys = rename(filter(keys, {sql("{} <> 0", net)}), tied.keys + net, changed + net);
  const Exprs same = pairwise_equal(query, tied.keys, changed);
  if (has_key_index(query, tied)) {
    const Order older{.sort = {}, .limit = sql("OFFSET greatest({}, 0) LIMIT 1", net)};
    keys = anti_join(keys, make(older, {filter(tied.rows, same)}));
  } else {
    // One pass counts the rows of all of the keys.
    keys = make(builder.with(std::string(kChangedRowsPrefix), keys, changed + net));
    const ColumnId count = builder.fresh();
    const Rel counts =
        make(Aggregate{tied.keys, {{count, {"count(*)"}}}}, {semi_join(tied.rows, keys, same)});
    keys = filter(make(LeftJoin{same, count}, {keys, counts}),
                  {sql("coalesce({}, 0) <= greatest({}, 0)", count, net)});
  }
  const ColumnId sign = builder.compute(keys, sql("CASE WHEN {} > 0 THEN 1 ELSE -1 END", net));
  return builder.with(std::string(kChangedRowsPrefix), keys, changed + ColumnList{sign});
}

}  // namespace

Rel with_counted_lookups(Query& query, const Rel& rel) {
  if (rel->shape == Shape::Linear) return rel;
  const auto* lookup = rel->as<Lookup>();
  if (!rel->free.empty() || (lookup == nullptr && !rel->is<Filter, Map, Join>())) return nullptr;
  const Rel left = with_counted_lookups(query, rel->inputs[0]);
  if (!left) return nullptr;
  if (rel->is<Filter, Map>()) return make(rel->op, {left});
  if (lookup == nullptr) {
    const Rel right = with_counted_lookups(query, rel->inputs[1]);
    return right ? make(rel->op, {left, right}) : nullptr;
  }
  if (lookup->kind == Lookup::Any) return counted_membership(query, *lookup, left, rel->inputs[1]);
  const Rel right = lookup->kind <= Lookup::Exists ? countable(rel->inputs[1]) : nullptr;
  return right ? counted_lookup(*lookup, left, right) : nullptr;
}

Rel counted_rows(const Node& lookup) { return as_correlated(lookup.inputs[1]).value_or(Correlated{}).rows; }

Terms flipped_rows(Builder& builder, const Node& lookup, const Terms& left, const Terms& right) {
  const Lookup& test = *lookup.as<Lookup>();
  const Correlated tied = as_correlated(lookup.inputs[1]).value_or(Correlated{});
  const Named keys = flipped_keys(builder, tied, sum(builder, right, tied.keys));
  ColumnId weight = builder.fresh();
  // Not under the subquery's own names, which an outer join gives to its padding.
  const ColumnList flipped = builder.fresh(tied.keys.size());
  Rel flips = renamed(keys, flipped + ColumnList{weight});
  Exprs ties;
  for (size_t i = 0; i < flipped.size(); ++i) {
    const Type& type = builder.plan.query.type(tied.keys[i]);
    ties.push_back(sql("{}{} {} {}{}", tied.outer[i], builder.plan.query.type(tied.outer[i]).compare_as,
                       type.equals, flipped[i], type.compare_as));
  }
  if (test.kind == Lookup::Exists) {
    // Each row goes with one outcome and comes back with the other.
    flips = make(Join{}, {flips, make(Generate{{"VALUES (true), (false)"}, {test.column}})});
    weight = builder.compute(flips, sql("CASE WHEN {0} THEN {1} ELSE -{1} END", test.column, weight));
  }
  Terms terms{{lookup.inputs[0], {}}};
  if (!left.empty()) {
    terms.push_back(sum(builder, left, list_of(lookup.inputs[0]->columns)));
    terms.back().sign = -1;
  }
  for (Term& term : terms) {
    // Nothing is read unless some key has flipped.
    const Rel rows = semi_join(term.rows, renamed(keys, builder.fresh(keys.columns.size())));
    term.rows = filter(make(Join{}, {flips, rows}), ties);
    term.weights.push_back(weight);
    if (test.kind == Lookup::Anti) term.sign = -term.sign;
  }
  return terms;
}

}  // namespace pg_trickle::delta
