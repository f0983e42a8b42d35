#include "pg_trickle/delta/join_order.hpp"

#include <algorithm>

#include "pg_trickle/delta/builder.hpp"
#include "pg_trickle/delta/indexes.hpp"

namespace pg_trickle::delta {
namespace {

// A table to join, or an operator to apply once the columns that it needs are there.
struct Step {
  Operator op;
  Rel right;
  ColumnSet needs;

  [[nodiscard]] bool is_table() const { return std::holds_alternative<Join>(op) && needs.empty(); }
  [[nodiscard]] bool is_condition() const {
    const auto* lookup = std::get_if<Lookup>(&op);
    return std::holds_alternative<Filter>(op) || (lookup != nullptr && lookup->kind <= Lookup::Anti);
  }
};

bool has_joins(const Rel& rel) {
  if (rel->is<Filter, Map, Lookup, BoundTest>()) return has_joins(rel->inputs[0]);
  return rel->is<Join, LeftJoin>();
}

// Also with the conditions and expressions that need nothing else.
bool is_table(const Rel& rel) {
  if (rel->is<Filter, Map>())
    return is_table(rel->inputs[0]) && (uses(rel->op) - rel->inputs[0]->columns).empty();
  return !has_joins(rel) && !rel->is<Lookup, BoundTest>();
}

// `outer` are the columns that come from outside the run.
void flatten(const Rel& rel, const ColumnSet& outer, std::vector<Step>& steps) {
  if (is_table(rel)) return steps.push_back({Join{}, rel, rel->free - outer});
  flatten(rel->inputs[0], outer, steps);
  const Rel right = rel->inputs.size() > 1 ? rel->inputs[1] : nullptr;
  if (rel->is<Join>()) {
    return (right->free - outer).empty() ? flatten(right, outer, steps)
                                         : steps.push_back({Join{}, right, right->free - outer});
  }
  steps.push_back(
      {rel->op, right, (right ? (uses(rel->op) - right->columns) | right->free : uses(rel->op)) - outer});
}

bool holds_changes(const Rel& rel) {
  return rel && std::ranges::any_of(nodes(rel), [](const Node* node) {
           return node->is<Named>() || (node->is<Scan>() && node->as<Scan>()->weight);
         });
}

class Orderer {
 public:
  explicit Orderer(const Rel& run) { flatten(run, run->free, steps_); }

  Rel finish() && {
    start();
    while (!steps_.empty()) {
      if (take([&](const Step& step) { return is_ready(step) && (step.is_condition() || !step.right); }))
        continue;
      if (take([&](const Step& step) { return step.is_table() && is_connected(step.right->columns); }))
        continue;
      if (!take([&](const Step& step) { return is_ready(step) && !step.is_table(); })) take(&Step::is_table);
    }
    return rows_;
  }

 private:
  // A semi-join with changes drives its table, and is kept together with it.
  void start() {
    if (take([](const Step& step) { return step.is_table() && holds_changes(step.right); })) return;
    const auto drives = [](const Step& step) {
      return std::holds_alternative<Lookup>(step.op) && std::get<Lookup>(step.op).kind == Lookup::Semi &&
             !step.needs.empty() && holds_changes(step.right);
    };
    const auto driver = std::ranges::find_if(steps_, drives);
    const ColumnSet needs = driver != steps_.end() ? driver->needs : ColumnSet{};
    if (!take([&](const Step& step) {
          return step.is_table() && std::ranges::includes(step.right->columns, needs);
        }))
      take(&Step::is_table);
    if (take([&](const Step& step) { return drives(step) && is_ready(step); })) rows_ = fence(rows_);
  }

  [[nodiscard]] bool is_ready(const Step& step) const {
    return std::ranges::includes(rows_->columns, step.needs);
  }

  [[nodiscard]] bool is_connected(const ColumnSet& table) const {
    return std::ranges::any_of(steps_, [&](const Step& step) {
      return step.is_condition() && !(step.needs & table).empty() && !(step.needs & rows_->columns).empty() &&
             (step.needs - table - rows_->columns).empty();
    });
  }

  bool take(const std::function<bool(const Step&)>& wanted) {
    const auto step = std::ranges::find_if(steps_, wanted);
    if (step == steps_.end()) return false;
    rows_ = !rows_ ? step->right
                   : make(step->op, step->right ? std::vector{rows_, step->right} : std::vector{rows_});
    steps_.erase(step);
    return true;
  }

  std::vector<Step> steps_;
  Rel rows_;
};

int64_t tables_joined(const Rel& body) {
  return 1 + std::ranges::count_if(nodes(body), [](const Node* node) { return node->is<Join, LeftJoin>(); });
}

}  // namespace

bool is_wide(const Rel& body) {
  constexpr int kMaxPlannedTables = 7;
  return tables_joined(body) > kMaxPlannedTables;
}

bool keeps_join_order(const Plan& plan, const Stage& stage, const std::set<Input>& changed) {
  constexpr int kMaxSearchedTables = 10;
  if (!is_wide(stage.body)) return false;
  if (changed.size() != 1 || tables_joined(stage.body) > kMaxSearchedTables) return true;
  return std::ranges::none_of(plan.source_lookups, [&](const SourceLookup& lookup) {
    return lookup.made_for.contains(*changed.begin()) &&
           stage.inputs.contains({Input::Source, lookup.source}) && !serves(plan.query, lookup);
  });
}

Rel in_driving_order(const Rel& rel) {
  // Below a run, or where there is none, only what hides its input can hold another.
  const std::function<Rel(const Rel&, bool)> visit = [&](const Rel& node, bool in_run) {
    const bool joins = has_joins(node);
    std::vector<Rel> inputs;
    for (const Rel& input : node->inputs)
      inputs.push_back(visit(input, joins && (input == node->inputs[0] || node->is<Join>())));
    const Rel rebuilt = inputs == node->inputs ? node : make(node->op, inputs);
    return joins && !in_run ? Orderer(rebuilt).finish() : rebuilt;
  };
  return visit(rel, false);
}

}  // namespace pg_trickle::delta
