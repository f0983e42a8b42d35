#include "pg_trickle/delta/derivative.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace pg_trickle::delta {
namespace {

// Identity (1) has 2^n - 1 terms for n changed inputs.
constexpr int kMaxSubsetInputs = 6;

Rel with_first(const Node& node, Rel first) {
  std::vector<Rel> inputs = node.inputs;
  inputs[0] = std::move(first);
  return make(node.op, std::move(inputs));
}

Term product(Rel rows, const Term& left, const Term& right, int sign) {
  ColumnList weights = left.weights;
  weights.insert(weights.end(), right.weights.begin(), right.weights.end());
  return {std::move(rows), weights, sign * left.sign * right.sign};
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

class Deriver {
 public:
  Deriver(Builder& builder, bool few_terms) : builder_(builder), few_terms_(few_terms) {}
  Terms derive(const Rel& rel);

 private:
  Terms derive_join(const Node& join);
  Terms derive_union(const Node& node);
  Terms derive_clock_test(const Node& node);

  Builder& builder_;
  bool few_terms_;
};

Terms Deriver::derive(const Rel& rel) {
  if (const auto* scan = rel->as<Scan>()) {
    if (!builder_.changed.contains(scan->input)) return {};
    const ColumnId weight = builder_.fresh();
    return {{make(Scan{scan->input, scan->columns, weight}), {weight}}};
  }
  if (rel->inputs.empty()) return {};
  if (rel->as<Union>() != nullptr) return derive_union(*rel);
  if (rel->as<ClockTest>() != nullptr) return derive_clock_test(*rel);
  if ((rel->as<Join>() != nullptr || rel->as<LeftJoin>() != nullptr) && !looks_up_right(*rel)) {
    return derive_join(*rel);
  }
  Terms terms = derive(rel->inputs[0]);
  for (Term& term : terms) term.rows = with_first(*rel, term.rows);
  return terms;
}

Terms Deriver::derive_join(const Node& join) {
  const Terms left = derive(join.inputs[0]);
  const Terms right = derive(join.inputs[1]);
  const auto inner = [&](const Term& l, const Term& r, int sign) {
    const auto* outer = join.as<LeftJoin>();
    return product(filter(make(Join{}, {l.rows, r.rows}), outer != nullptr ? outer->on : std::vector<Expr>{}),
                   l, r, sign);
  };
  Terms terms;
  for (const Term& r : right) terms.push_back(inner({join.inputs[0], {}}, r, 1));
  Term other{join.inputs[1], {}};
  if (few_terms_ && !left.empty() && !right.empty()) {
    Terms before = right;
    for (Term& term : before) term.sign = -term.sign;
    before.push_back(other);
    other = sum(builder_, before, list_of(join.inputs[1]->columns));
  }
  for (const Term& l : left) {
    terms.push_back(product(make(join.op, {l.rows, other.rows}), l, other, 1));
    if (few_terms_) continue;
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

Terms Deriver::derive_clock_test(const Node& node) {
  const ClockTest& test = std::get<ClockTest>(node.op);
  const Terms changes = derive(node.inputs[0]);
  Terms terms = changes;
  for (Term& term : terms) term.rows = with_first(node, term.rows);
  const Terms moves = derive(node.inputs[1]);
  if (moves.empty()) return terms;

  const auto end_of_band = [&](const char* direction) {
    return builder_.scalar(
        make(Order{.sort = {{test.bound, direction}}, .limit = {"LIMIT 1"}}, {moves[0].rows}),
        reference(test.bound));
  };
  const Expr band = sql("({0}) {1} {2} AND ({0}) {3} {4}", test.operand, test.at_least, end_of_band("ASC"),
                        test.at_most, end_of_band("DESC"));
  const Map outcome{{{test.column, sql("({}) {} {}", test.operand, test.compare, test.bound)}}};
  const auto crossing = [&](const Term& rows, int sign) {
    return product(make(outcome, {make(Join{}, {filter(rows.rows, {band}), moves[0].rows})}), rows, moves[0],
                   sign);
  };
  terms.push_back(crossing({node.inputs[0], {}}, 1));
  if (changes.empty()) return terms;
  terms.push_back(crossing(sum(builder_, changes, list_of(node.inputs[0]->columns)), -1));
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
  const auto changed_scans = std::ranges::count_if(nodes(rel), [&](const Node* node) {
    return node->as<Scan>() != nullptr && builder.changed.contains(node->as<Scan>()->input);
  });
  return Deriver(builder, changed_scans > kMaxSubsetInputs).derive(rel);
}

Term sum(Builder& builder, const Terms& terms, const ColumnList& columns) {
  return sum_of(builder, terms, columns, std::vector<ColumnList>(terms.size(), columns));
}

}  // namespace pg_trickle::delta
