#include "pg_trickle/delta/reach.hpp"

#include <utility>

namespace pg_trickle::delta {
namespace {

// Rows that stand for every change in a subquery. Only their `known` columns are those of the subquery's
// rows; a condition on any other is left out, which reaches more.
struct Probe {
  Rel rows;
  std::vector<Expr> conditions;
  ColumnSet known;

  void require(const Expr& condition, const ColumnSet& scope) {
    if (!((condition.uses & scope) - known).empty()) return;
    if ((condition.uses - rows->columns).empty()) {
      rows = filter(rows, {condition});
    } else {
      conditions.push_back(condition);
    }
  }
};
using Probes = std::vector<Probe>;

Rel replace(const Rel& rel, const Node* from, const Rel& to) {
  if (rel.get() == from) return to;
  std::vector<Rel> inputs;
  for (const Rel& input : rel->inputs) inputs.push_back(replace(input, from, to));
  return inputs == rel->inputs ? rel : make(rel->op, inputs);
}

class Finder {
 public:
  Finder(const Plan& plan, Weights& weights, Rel body)
      : plan_(plan), weights_(weights), body_(std::move(body)) {}

  std::vector<Reach> finish() && {
    visit(body_);
    return std::move(reaches_);
  }

 private:
  void visit(const Rel& rel) {
    if (rel->shape == Shape::Linear) return;
    visit(rel->inputs[0]);
    const auto* outer = rel->as<LeftJoin>();
    if (rel->as<Join>() != nullptr && !looks_up_right(*rel)) return visit(rel->inputs[1]);
    if (rel->inputs.size() < 2 || rel->as<ClockTest>() != nullptr) return;
    for (Probe& probe : right_probes(*rel)) {
      Rel body = body_;
      // Weights already cover the matched rows.
      if (outer != nullptr && !looks_up_right(*rel)) {
        probe.conditions.push_back({name(outer->marker) + " IS NULL"});
        body = replace(body_, rel.get(), unmatched(plan_.query, rel->inputs[0], rel->inputs[1], outer->on));
      }
      reaches_.push_back({probe.rows, probe.conditions, body});
    }
  }

  Probes right_probes(const Node& node) {
    const Rel& right = node.inputs[1];
    if (const auto* outer = node.as<LeftJoin>()) return probes(filter(right, outer->on));
    const auto* lookup = node.as<Lookup>();
    if (lookup == nullptr || lookup->tests.empty()) return probes(right);
    Probes found;
    for (const Probe& probe : probes(right)) {
      for (const Expr& test : lookup->tests) found.emplace_back(probe).require(test, right->columns);
    }
    return found;
  }

  // Ties a probe of a join's or lookup's right side to the left rows that see it. Left rows that are gone
  // need no tie: the left side's own probes stand for them.
  static Probe seen_from(const Rel& left, Probe probe) {
    const std::vector<Expr> conditions = std::exchange(probe.conditions, {});
    probe.known = probe.rows->columns;
    if (left->free.empty()) {
      probe.rows = make(Join{}, {left, probe.rows});
      probe.known = probe.rows->columns;
    }
    for (const Expr& condition : conditions) probe.require(condition, left->columns);
    return probe;
  }

  Probes probes(const Rel& rel) {
    if (rel->shape == Shape::Linear && rel->free.empty()) {
      const Weights::Terms terms = weights_.terms(rel);
      if (terms.empty()) return {};
      return {{weights_.sum(terms, list_of(rel->columns)).rows, {}, rel->columns}};
    }
    Probes found;
    if (rel->as<Union>() != nullptr || rel->as<Aggregate>() != nullptr || rel->as<Window>() != nullptr ||
        rel->as<Order>() != nullptr) {
      for (const Rel& input : rel->inputs) {
        for (const Probe& probe : probes(input)) found.push_back({probe.rows, probe.conditions, {}});
      }
      return found;
    }
    if (rel->inputs.empty()) return found;
    found = probes(rel->inputs[0]);
    for (Probe& probe : found) pass_through(*rel, probe);
    if (rel->inputs.size() < 2) return found;
    for (const Probe& right : right_probes(*rel)) {
      Probe probe = seen_from(rel->inputs[0], right);
      probe.known = probe.known & rel->inputs[0]->columns;
      if (rel->as<Join>() != nullptr) probe.known = probe.known | right.known;
      found.push_back(probe);
    }
    return found;
  }

  static void pass_through(const Node& node, Probe& probe) {
    if (const auto* filter = node.as<Filter>()) probe.require(filter->condition, node.columns);
    const auto* map = node.as<Map>();
    if (map == nullptr) return;
    Map computable = *map;
    std::erase_if(computable.columns, [&](const Computed& c) {
      // NULL padding reuses the number of a column that an operator below has hidden.
      return !(c.value.uses - probe.known).empty() || probe.rows->columns.contains(c.column);
    });
    if (computable.columns.empty()) return;
    probe.rows = make(computable, {probe.rows});
    for (const Computed& computed : computable.columns) probe.known.insert(computed.column);
  }

  const Plan& plan_;
  Weights& weights_;
  Rel body_;
  std::vector<Reach> reaches_;
};

}  // namespace

std::vector<Reach> find_reaches(const Plan& plan, Weights& weights, const Rel& body) {
  return Finder(plan, weights, body).finish();
}

}  // namespace pg_trickle::delta
