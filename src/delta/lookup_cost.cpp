#include "pg_trickle/delta/keys.hpp"

#include <algorithm>

namespace pg_trickle::delta {
namespace {

bool is_one_row(const Plan& plan, const Scan& scan) {
  if (scan.input.kind != Input::Stage) return false;
  const Stage& stage = plan.stages[scan.input.index];
  return stage.inputs.empty() || (stage.unique_key && stage.unique_key->empty());
}

bool reads_table(const Plan& plan, const Rel& rel, bool of_many_rows) {
  return std::ranges::any_of(nodes(rel), [&](const Node* node) {
    return node->is<Scan>() && !(of_many_rows && is_one_row(plan, *node->as<Scan>()));
  });
}

// Whether equalities, directly or through other tables, connect the two sides. A range serves too, where
// `ranges` is set.
bool are_tied(const Rel& body, const Node& node, bool ranges) {
  ColumnSet right;
  for (const Node* part : nodes(node.inputs[1])) right.insert(part->columns.begin(), part->columns.end());
  const ColumnSet left = node.inputs[0]->columns | node.free;
  for (const Node* part : nodes(body)) {
    if (part->inputs.empty() && !part->free.empty() && !(part->columns & right).empty()) return true;
    for (const Expr* expr : expressions(part->op)) {
      const bool serves = !expr->sought.empty() || (ranges && expr->orders);
      // In a list of tables, the tie may be to one that comes later.
      const ColumnSet others = node.is<Join>() ? expr->uses - right : expr->uses & left;
      if (serves && !(expr->uses & right).empty() && !others.empty()) return true;
    }
  }
  return false;
}

}  // namespace

std::optional<Cost> cost_of_lookups(const Plan& plan, const Stage& stage) {
  for (const Node* node : nodes(stage.body)) {
    // Whether the list of an IN is empty, or has a NULL, hardly ever changes.
    if (node->is<Lookup>() && node->as<Lookup>()->counted && node->inputs[1]->free.empty()) continue;
    if (const auto* test = node->as<BoundTest>()) {
      const Column& operand = plan.query.columns[test->operand];
      const bool computed = std::ranges::any_of(nodes(node->inputs[0]), [&](const Node* part) {
        return part->is<Map>() &&
               std::ranges::count(part->as<Map>()->columns, test->operand, &Computed::column) > 0;
      });
      if (computed && operand.source_name.empty() && reads_table(plan, node->inputs[0], true))
        return Cost{Cost::Input,
                    "its whole input whenever a bound moves, since no index holds the expression that is "
                    "compared with it"};
    } else if ((node->is<Join>() || depends_on_right(*node)) &&
               !are_tied(stage.body, *node, depends_on_right(*node))) {
      for (const auto& [changing, read] : {std::pair(1, 0), std::pair(0, 1)}) {
        if (!reads_table(plan, node->inputs[changing], false) || !reads_table(plan, node->inputs[read], true))
          continue;
        return Cost{
            Cost::Input,
            reads_table(plan, node->inputs[changing], true)
                ? "a whole input, since no equality ties it to the table that it is joined to"
                : "its whole input whenever the time or the single value that every row uses changes"};
      }
    }
  }
  return std::nullopt;
}

}  // namespace pg_trickle::delta
