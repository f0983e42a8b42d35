#include "pg_trickle/delta/derivative.hpp"

#include <algorithm>

#include "pg_trickle/delta/existence.hpp"
#include "pg_trickle/delta/join_order.hpp"
#include "pg_trickle/delta/new_parents.hpp"

namespace pg_trickle::delta {
namespace {

// Identity (1) has 2^n - 1 terms for n changed inputs.
constexpr int kMaxSubsetInputs = 3;

Term product(Rel rows, const Term& left, const Term& right, int sign) {
  return {std::move(rows), left.weights + right.weights, sign * left.sign * right.sign};
}

Term sum_of(Builder& builder, const Terms& terms, const ColumnList& columns,
            std::vector<ColumnList> branches) {
  const ColumnId weight = builder.fresh();
  Union all{columns, std::move(branches)};
  all.columns.push_back(weight);
  std::vector<Rel> inputs;
  for (size_t i = 0; i < terms.size(); ++i) {
    all.branches[i].push_back(weight);
    inputs.push_back(make(Map{{{weight, terms[i].weight()}}}, {terms[i].rows}));
  }
  return {make(all, inputs), {weight}};
}

int64_t changed_scans(const Builder& builder, const Rel& rel) {
  return std::ranges::count_if(nodes(rel), [&](const Node* node) {
    return node->is<Scan>() && builder.changed.contains(node->as<Scan>()->input);
  });
}

// Notes for each column of a table whether a comparison above, of those in `compared`, rejects its NULLs.
// A table can be in the tree twice.
void find_compared(const Rel& rel, ColumnSet compared, std::map<ColumnId, bool>& found) {
  if (rel->is<Scan>()) {
    for (const ColumnId column : rel->columns)
      found.try_emplace(column, true).first->second &= compared.contains(column);
  }
  if (const auto* where = rel->as<Filter>(); where != nullptr && where->condition.orders)
    compared.insert({where->condition.orders->first, where->condition.orders->second});
  for (size_t i = 0; i < rel->inputs.size(); ++i) {
    const bool passes = i == 0 ? rel->is<Filter, Map, Join, LeftJoin, Lookup, BoundTest>() : rel->is<Join>();
    find_compared(rel->inputs[i], passes ? compared : ColumnSet{}, found);
  }
}

class Deriver {
 public:
  Deriver(Builder& builder, bool few_terms) : builder_(builder), few_terms_(few_terms) {
    find_compared(builder.stage.body, {}, compared_);
  }
  Terms derive(const Rel& rel);

 private:
  Terms derive_join(const Node& join);
  Terms derive_operand(const Rel& rel, bool as_one);
  Terms derive_union(const Node& node);
  Terms derive_bound_test(const Node& node);

  Builder& builder_;
  bool few_terms_;
  std::map<ColumnId, bool> compared_;
};

Terms Deriver::derive(const Rel& rel) {
  if (const auto* scan = rel->as<Scan>()) {
    if (!builder_.changed.contains(scan->input)) return {};
    const ColumnId weight = builder_.fresh();
    Rel rows = make(Scan{scan->input, scan->columns, weight});
    // The planner would look a row up in the other table before it saw that a NULL fails their comparison.
    for (const ColumnId column : scan->columns) {
      if (compared_[column] && !builder_.plan.query.columns[column].not_null)
        rows = filter(rows, {sql("{} IS DISTINCT FROM NULL", column)});
    }
    return {{rows, {weight}}};
  }
  if (rel->inputs.empty()) return {};
  if (rel->is<Union>()) return derive_union(*rel);
  if (rel->is<BoundTest>()) return derive_bound_test(*rel);
  if (rel->is<Join, LeftJoin>() && !looks_up_right(*rel)) return derive_join(*rel);
  Terms terms = derive(rel->inputs[0]);
  const bool counted = rel->is<Lookup>() && rel->as<Lookup>()->counted;
  const Terms right = counted ? derive(counted_rows(*rel)) : Terms{};
  const Terms flipped = right.empty() ? Terms{} : flipped_rows(builder_, *rel, terms, right);
  for (Term& term : terms) term.rows = with_input(*rel, 0, term.rows);
  return terms + flipped;
}

Terms Deriver::derive_operand(const Rel& rel, bool as_one) {
  Terms terms = derive(rel);
  if (!as_one || terms.size() < 2) return terms;
  Term all = sum(builder_, terms, list_of(rel->columns));
  if (all.rows->free.empty()) all.rows = make(builder_.with("joined", all.rows, list_of(all.rows->columns)));
  return {all};
}

Terms Deriver::derive_join(const Node& join) {
  const Terms left =
      derive_operand(join.inputs[0], few_terms_ && changed_scans(builder_, join.inputs[1]) > 0);
  const Terms right = derive_operand(join.inputs[1], few_terms_ && !left.empty());
  const auto inner = [&](const Term& l, const Term& r, int sign) {
    const auto* outer = join.as<LeftJoin>();
    return product(filter(make(Join{}, {l.rows, r.rows}), outer != nullptr ? outer->on : std::vector<Expr>{}),
                   l, r, sign);
  };
  Terms terms;
  for (const Term& r : right) terms.push_back(inner({join.inputs[0], {}}, r, 1));
  for (const Term& l : left) {
    terms.push_back(product(make(join.op, {l.rows, join.inputs[1]}), l, {}, 1));
    for (const Term& r : right) terms.push_back(inner(l, r, -1));
  }
  return terms;
}

Terms Deriver::derive_union(const Node& node) {
  const Union& all = std::get<Union>(node.op);
  Terms parts;
  std::vector<ColumnList> branches;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    for (const Term& term : derivative(builder_, node.inputs[i])) {
      parts.push_back(term);
      branches.push_back(all.branches[i]);
    }
  }
  if (parts.empty()) return {};
  return {sum_of(builder_, parts, all.columns, branches)};
}

Terms Deriver::derive_bound_test(const Node& node) {
  const BoundTest& test = std::get<BoundTest>(node.op);
  const Terms changes = derive(node.inputs[0]);
  Terms terms = changes;
  for (Term& term : terms) term.rows = with_input(node, 0, term.rows);
  const Terms moves = derive(node.inputs[1]);
  if (moves.empty()) return terms;

  const Rel& bounds = moves[0].rows;
  const auto end_of_band = [&](bool upper) {
    return builder_.scalar(first_rows(bounds, {{test.bound, upper}}), reference(test.bound));
  };
  const Expr band = sql("{0} {1} {2} AND {0} {3} {4}", test.operand, test.at_least, end_of_band(false),
                        test.at_most, end_of_band(true));
  const Map outcome{{{test.column, sql("{} {} {}", test.operand, test.compare, test.bound)}}};
  const auto add_crossing = [&](const Term& rows, int sign) {
    // NULL sorts as the upper end, which leaves no band. Then every row's outcome may change.
    std::vector<Rel> candidates{filter(rows.rows, {band})};
    if (test.nullable) candidates.push_back(semi_join(rows.rows, bounds, {is_null(reference(test.bound))}));
    for (const Rel& crossed : candidates)
      terms.push_back(product(make(outcome, {make(Join{}, {crossed, bounds})}), rows, moves[0], sign));
  };
  add_crossing({node.inputs[0], {}}, 1);
  if (!changes.empty()) add_crossing(sum(builder_, changes, list_of(node.inputs[0]->columns)), -1);
  return terms;
}

}  // namespace

Expr Term::weight() const {
  Expr product = as_expr(int64_t{sign});
  // A weight is NULL on the padded side of an outer join.
  for (const ColumnId column : weights) product = sql("{} * coalesce({}, 1)", product, column);
  return product;
}

Terms derivative(Builder& builder, const Rel& rel) {
  if (changed_scans(builder, rel) <= kMaxSubsetInputs)
    return cancel_new_parents(builder, rel, Deriver(builder, false).derive(rel));
  // What is evaluated once must not be a cross product that a later condition cuts down.
  return Deriver(builder, true).derive(in_driving_order(rel));
}

Term sum(Builder& builder, const Terms& terms, const ColumnList& columns) {
  return sum_of(builder, terms, columns, std::vector<ColumnList>(terms.size(), columns));
}

}  // namespace pg_trickle::delta
