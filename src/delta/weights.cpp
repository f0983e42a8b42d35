#include "pg_trickle/delta/weights.hpp"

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

Weights::Term product(Rel rows, const Weights::Term& left, const Weights::Term& right, int sign) {
  ColumnList weights = left.weights;
  weights.insert(weights.end(), right.weights.begin(), right.weights.end());
  return {std::move(rows), weights, sign * left.sign * right.sign};
}

}  // namespace

std::string Weights::Term::weight() const {
  std::string product = std::to_string(sign);
  // A weight is NULL on the padded side of an outer join.
  for (const ColumnId column : weights) product += fmt::format(" * coalesce({}, 1)", name(column));
  return product;
}

Weights::Weights(const Plan& plan, const Changed& changed)
    : plan_(plan), changed_(changed), next_column_(static_cast<ColumnId>(plan.query.columns.size())) {}

Weights::Terms Weights::terms(const Rel& rel) {
  const auto changed_scans = std::ranges::count_if(nodes(rel), [&](const Node* node) {
    return node->as<Scan>() != nullptr && changed_.contains(node->as<Scan>()->input);
  });
  return derive(rel, changed_scans > kMaxSubsetInputs);
}

Weights::Term Weights::sum(const Terms& terms, const ColumnList& columns) {
  return sum(terms, columns, std::vector<ColumnList>(terms.size(), columns));
}

Weights::Term Weights::sum(const Terms& terms, const ColumnList& columns, std::vector<ColumnList> branches) {
  const ColumnId weight = next_column_++;
  Union all{columns, std::move(branches)};
  all.columns.push_back(weight);
  std::vector<Rel> inputs;
  for (size_t i = 0; i < terms.size(); ++i) {
    all.branches[i].push_back(weight);
    inputs.push_back(make(Map{{{weight, {terms[i].weight(), set_of(terms[i].weights)}}}}, {terms[i].rows}));
  }
  return {make(all, inputs), {weight}};
}

Weights::Terms Weights::derive(const Rel& rel, bool few_terms) {
  if (const auto* scan = rel->as<Scan>()) {
    if (!changed_.contains(scan->input)) return {};
    const ColumnId weight = next_column_++;
    return {{make(Scan{scan->input, scan->columns, weight}), {weight}}};
  }
  if (rel->inputs.empty()) return {};
  if (rel->as<Union>() != nullptr) return derive_union(*rel);
  if (rel->as<ClockTest>() != nullptr) return derive_clock_test(*rel, few_terms);
  if ((rel->as<Join>() != nullptr || rel->as<LeftJoin>() != nullptr) && !looks_up_right(*rel)) {
    return derive_join(*rel, few_terms);
  }
  Terms terms = derive(rel->inputs[0], few_terms);
  for (Term& term : terms) term.rows = with_first(*rel, term.rows);
  return terms;
}

Weights::Terms Weights::derive_join(const Node& join, bool few_terms) {
  const Terms left = derive(join.inputs[0], few_terms);
  const Terms right = derive(join.inputs[1], few_terms);
  const auto inner = [&](const Term& l, const Term& r, int sign) {
    const auto* outer = join.as<LeftJoin>();
    return product(filter(make(Join{}, {l.rows, r.rows}), outer != nullptr ? outer->on : std::vector<Expr>{}),
                   l, r, sign);
  };
  Terms terms;
  for (const Term& r : right) terms.push_back(inner({join.inputs[0], {}}, r, 1));
  Term other{join.inputs[1], {}};
  if (few_terms && !left.empty() && !right.empty()) {
    Terms before = right;
    for (Term& term : before) term.sign = -term.sign;
    before.push_back(other);
    other = sum(before, list_of(join.inputs[1]->columns));
  }
  for (const Term& l : left) {
    terms.push_back(product(make(join.op, {l.rows, other.rows}), l, other, 1));
    if (few_terms) continue;
    for (const Term& r : right) terms.push_back(inner(l, r, -1));
  }
  return terms;
}

Weights::Terms Weights::derive_union(const Node& node) {
  const Union& all = std::get<Union>(node.op);
  Terms parts;
  std::vector<ColumnList> branches;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    for (const Term& term : terms(node.inputs[i])) {
      parts.push_back(term);
      branches.push_back(all.branches[i]);
    }
  }
  if (parts.empty()) return {};
  return {sum(parts, all.columns, branches)};
}

Weights::Terms Weights::derive_clock_test(const Node& node, bool few_terms) {
  const ClockTest& test = std::get<ClockTest>(node.op);
  const Terms changes = derive(node.inputs[0], few_terms);
  Terms terms = changes;
  for (Term& term : terms) term.rows = with_first(node, term.rows);
  const Terms moves = derive(node.inputs[1], few_terms);
  if (moves.empty()) return terms;

  const std::string bounds = select(plan_, moves[0].rows, {name(test.bound)});
  const Expr band{
      fmt::format("({0}) {1} ({3} ORDER BY 1 LIMIT 1) AND ({0}) {2} ({3} ORDER BY 1 DESC LIMIT 1)",
                  test.operand.sql, test.at_least, test.at_most, bounds),
      test.operand.uses};
  const Map outcome{{{test.column,
                      {fmt::format("({}) {} {}", test.operand.sql, test.compare, name(test.bound)),
                       test.operand.uses | ColumnSet{test.bound}}}}};
  const auto crossing = [&](const Term& rows, int sign) {
    return product(make(outcome, {make(Join{}, {filter(rows.rows, {band}), moves[0].rows})}), rows, moves[0],
                   sign);
  };
  terms.push_back(crossing({node.inputs[0], {}}, 1));
  if (changes.empty()) return terms;
  terms.push_back(crossing(sum(changes, list_of(node.inputs[0]->columns)), -1));
  return terms;
}

}  // namespace pg_trickle::delta
