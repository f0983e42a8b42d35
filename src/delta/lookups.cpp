#include "pg_trickle/delta/lookups.hpp"

#include <algorithm>

#include "pg_trickle/delta/indexes.hpp"
#include "pg_trickle/delta/keys.hpp"

namespace pg_trickle::delta {
namespace {

// The columns of the first table that are looked up from the second.
using TiedColumns = std::map<std::pair<const Node*, const Node*>, ColumnSet>;

TiedColumns ties_in(const Rel& rel) {
  std::map<ColumnId, const Node*> origin = origins(rel);
  TiedColumns ties;
  for (const Node* node : nodes(rel)) {
    if (const auto* test = node->as<BoundTest>())
      ties[{origin[test->operand], origin[test->bound]}].insert(test->operand);
    for (const Expr* expr : expressions(node->op)) {
      for (const ColumnId column : expr->sought) {
        const ColumnSet others = expr->uses - ColumnSet{column};
        const Node* other = others.empty() ? nullptr : origin[*others.begin()];
        if (other != origin[column]) ties[{origin[column], other}].insert(column);
      }
    }
  }
  return ties;
}

std::set<Input> inputs_of(const Rel& rel) {
  std::set<Input> inputs;
  for (const Node* node : nodes(rel)) {
    if (node->is<Scan>()) inputs.insert(node->as<Scan>()->input);
  }
  return inputs;
}

class JoinGraph {
 public:
  JoinGraph(const Plan& plan, const Rel& rel) : plan_(plan), ties_(ties_in(rel)) { add_tables(rel, nullptr); }

  void add_lookups(std::map<ColumnList, std::set<Input>>& found) const {
    const auto add = [&](const ColumnSet& columns, const std::set<Input>& inputs) {
      const auto [entry, is_new] = found.try_emplace(list_of(columns), inputs);
      if (inputs.empty()) entry->second.clear();
      if (!entry->second.empty()) entry->second.insert(inputs.begin(), inputs.end());
    };
    const auto follow = [&](std::set<const Node*> reached, const std::set<Input>& inputs) {
      while (!inputs.empty() && reached.size() < tables_.size()) {
        const auto [table, columns] = next_step(reached);
        if (!columns.empty()) add(columns, inputs);
        reached.insert(table);
      }
    };
    for (const Table& table : tables_) follow({table.rows.get()}, inputs_of(table.rows));
    // The rows that a change reaches evaluate their subquery or outer join again.
    for (const Rel& side : right_sides_) {
      const std::vector<const Node*> inside = nodes(side);
      std::set<const Node*> outside;
      for (const Table& table : tables_) {
        if (std::ranges::count(inside, table.rows.get()) == 0) outside.insert(table.rows.get());
      }
      follow(outside, inputs_of(side));
    }
    for (const auto& [ends, columns] : ties_) {
      if (!has_table(ends.first) || !has_table(ends.second)) add(columns, {});
    }
  }

 private:
  struct Table {
    Rel rows;
    const Node* right_side;  // the innermost that it lies in
  };

  void add_tables(const Rel& rel, const Node* right_side) {
    if (rel->inputs.empty() || rel->is<Union, Recursive>()) {
      if (!has_table(rel.get())) tables_.push_back({rel, right_side});
      return;
    }
    add_tables(rel->inputs[0], right_side);
    if (rel->inputs.size() < 2) return;
    if (depends_on_right(*rel)) right_sides_.push_back(rel->inputs[1]);
    add_tables(rel->inputs[1], depends_on_right(*rel) ? rel->inputs[1].get() : right_side);
  }

  [[nodiscard]] bool has_table(const Node* node) const {
    return std::ranges::any_of(tables_, [&](const Table& table) { return table.rows.get() == node; });
  }

  // The table that is cheapest to look up from those, and by which columns.
  [[nodiscard]] std::pair<const Node*, ColumnSet> next_step(const std::set<const Node*>& reached) const {
    enum Way { ByKey, ByIndex, ByScan, OutOfRightSide, Untied, NoWay } cheapest = NoWay;
    std::pair<const Node*, ColumnSet> step;
    for (const Table& table : tables_) {
      if (reached.contains(table.rows.get())) continue;
      ColumnSet direct;
      ColumnSet outward;
      for (const Table& from : tables_) {
        const auto tie = ties_.find({table.rows.get(), from.rows.get()});
        if (tie == ties_.end() || !reached.contains(from.rows.get())) continue;
        ColumnSet& columns =
            from.right_side == nullptr || from.right_side == table.right_side ? direct : outward;
        columns.insert(tie->second.begin(), tie->second.end());
      }
      const std::optional<int> source = source_under(table.rows);
      const Way way = direct.empty()                         ? (outward.empty() ? Untied : OutOfRightSide)
                      : is_unique(plan_, table.rows, direct) ? ByKey
                      : !source || serves(plan_.query, {*source, list_of(direct)}) ? ByIndex
                                                                                   : ByScan;
      if (way < cheapest) step = {table.rows.get(), direct.empty() ? outward : direct};
      cheapest = std::min(cheapest, way);
    }
    return step;
  }

  const Plan& plan_;
  TiedColumns ties_;
  std::vector<Table> tables_;
  std::vector<Rel> right_sides_;
};

void add_lookups(const Plan& plan, const Rel& rel, std::map<ColumnList, std::set<Input>>& found) {
  const Node* top = rel.get();
  while (top->inputs.size() == 1) top = top->inputs[0].get();
  if (!top->is<Union>()) return JoinGraph(plan, rel).add_lookups(found);
  for (const Rel& branch : top->inputs) add_lookups(plan, branch, found);
}

}  // namespace

std::map<ColumnId, const Node*> origins(const Rel& rel) {
  std::map<ColumnId, const Node*> found;
  std::vector<const Node*> all = nodes(rel);
  std::ranges::reverse(all);
  for (const Node* node : all) {
    if (const auto* map = node->as<Map>()) {
      for (const Computed& computed : map->columns)
        found.emplace(computed.column,
                      computed.value.uses.empty() ? node : found[*computed.value.uses.begin()]);
    } else if (node->inputs.empty() || node->is<Union>()) {
      // A union may show its first branch's columns under their own numbers.
      for (const ColumnId column : node->columns) {
        if (node->inputs.empty() || !found.contains(column)) found[column] = node;
      }
    }
  }
  return found;
}

std::set<ColumnList> join_columns(const Rel& rel) {
  std::set<ColumnList> lists;
  for (const auto& tie : ties_in(rel)) lists.insert(list_of(tie.second));
  return lists;
}

std::map<ColumnList, std::set<Input>> lookups_by_input(const Plan& plan, const Rel& rel) {
  std::map<ColumnList, std::set<Input>> found;
  add_lookups(plan, rel, found);
  return found;
}

}  // namespace pg_trickle::delta
