// Finds the columns by which deltas look rows up. Stages get an index on them; for sources it is advice.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "pg_trickle/delta/printer.hpp"

namespace pg_trickle::delta {
namespace {

constexpr size_t kMaxIndexColumns = 3;

void index_stage(const Query& query, Stage& stage, const ColumnList& columns, const std::string& where = "") {
  if (stage.row_index.kind == Locator::Columns && stage.row_index.columns.front() == columns.front()) return;
  std::vector<std::string> ordered;
  for (const ColumnId column : columns) {
    if (query.type(column).index == IndexMethod::Btree && ordered.size() < kMaxIndexColumns) {
      ordered.push_back(stored_name(stage, column));
    }
  }
  if (!ordered.empty()) {
    stage.indexes.insert(fmt::format("({}){}", fmt::join(ordered, ", "), where));
  } else if (query.type(columns.front()).index == IndexMethod::HashedText) {
    // Every lookup would have to read a list of pending entries.
    stage.indexes.insert(
        fmt::format("USING gin ({} pgtrickle_store.hashed_text_ops) WITH (fastupdate = off){}",
                    stored_name(stage, columns.front()), where));
  } else if (query.type(columns.front()).index == IndexMethod::Hash) {
    stage.indexes.insert(fmt::format("USING hash ({}){}", stored_name(stage, columns.front()), where));
  }
}

// A stage's own rows are looked up by the columns that its subqueries and outer joins are tied to.
void index_reach(const Query& query, Stage& stage) {
  const ColumnSet stored = set_of(stage.columns);
  for (const Node* node : nodes(stage.body)) {
    const auto* join = node->as<LeftJoin>();
    if (join == nullptr && node->as<Lookup>() == nullptr && !looks_up_right(*node)) continue;
    const bool padded_only = join != nullptr && !looks_up_right(*node) && stored.contains(join->marker);
    const std::string where = padded_only ? " WHERE " + stored_name(stage, join->marker) + " IS NULL" : "";
    std::vector<const Node*> tied = nodes(node->inputs[1]);
    tied.push_back(node);
    for (const Node* part : tied) {
      for (const Expr* expr : expressions(part->op)) {
        for (const ColumnId column : expr->sought& stored & node->inputs[0]->columns) {
          index_stage(query, stage, {column}, where);
        }
      }
    }
  }
}

// The first rows in order are read from the front of an index.
void index_order(Plan& plan, const Stage& stage, const Order& order) {
  const Scan* scan = scan_under(stage.body->inputs[0]);
  if (scan == nullptr || scan->input.kind != Input::Stage) return;
  Stage& below = plan.stages[scan->input.index];
  std::vector<std::string> keys;
  for (const SortKey& key : order.sort) {
    if (std::ranges::count(scan->columns, key.column) == 0 ||
        plan.query.type(key.column).index != IndexMethod::Btree || key.direction.starts_with("USING") ||
        keys.size() == kMaxIndexColumns) {
      break;
    }
    keys.push_back(stored_name(below, key.column) + " " + key.direction);
  }
  if (!keys.empty()) below.indexes.insert(fmt::format("({})", fmt::join(keys, ", ")));
}

// So is the successor of a removed extreme, where no key narrows the search.
void index_extremes(Plan& plan, const Stage& stage, const Aggregate& aggregate) {
  for (const AggregateCall& call : aggregate.calls) {
    const std::optional<ColumnId> column = call.argument;
    const Scan* scan = scan_holding(stage.body->inputs[0], column);
    if (!call.is_extreme() || !column || scan == nullptr) continue;
    if (scan->input.kind == Input::Source) {
      plan.source_lookups.insert({scan->input.index, {*column}});
    } else if (plan.query.type(*column).index == IndexMethod::Btree) {
      index_stage(plan.query, plan.stages[scan->input.index], {*column});
    }
  }
}

bool rereads_groups(const Stage& stage) {
  return stage.rule == Rule::Rederive ||
         std::ranges::any_of(stage.accumulators, [](const auto& a) { return !a.removed.empty(); });
}

void index_groups(Stage& below, const ColumnList& keys) {
  if (below.row_index.kind == Locator::KeyHash && below.row_index.columns == keys) return;
  Strings stored;
  for (const ColumnId key : keys) stored.push_back(stored_name(below, key));
  below.indexes.insert("(" + locate(Locator::KeyHash, stored)[0] + ")");
}

std::vector<ColumnList> lookups(const Stage& stage) {
  std::vector<ColumnList> found;
  for (const Node* node : nodes(stage.body)) {
    for (const Expr* expr : expressions(node->op)) {
      for (const ColumnId column : expr->sought) found.push_back({column});
    }
    if (const auto* test = node->as<ClockTest>(); test != nullptr && test->operand.uses.size() == 1) {
      found.push_back(list_of(test->operand.uses));
    }
  }
  if (rereads_groups(stage) && !stage_holding_keys(*stage.body)) found.push_back(group_keys(*stage.body));
  return found;
}

std::set<ColumnList> in_branches(const Union& all, const std::set<ColumnList>& wanted) {
  std::set<ColumnList> found;
  for (const ColumnList& branch : all.branches) {
    for (const ColumnList& columns : wanted) found.insert(all.in_branch(branch, columns));
  }
  return found;
}

void index_inputs(Plan& plan, const Stage& stage) {
  std::set<ColumnList> wanted;
  for (const ColumnList& columns : lookups(stage)) wanted.insert(columns);
  for (const Node* node : nodes(stage.body)) {
    if (const auto* all = node->as<Union>()) wanted.merge(in_branches(*all, wanted));
    const auto* scan = node->as<Scan>();
    if (scan == nullptr) continue;
    for (ColumnList columns : wanted) {
      std::erase_if(columns, [&](ColumnId column) { return !node->columns.contains(column); });
      if (columns.empty()) continue;
      if (scan->input.kind == Input::Stage) {
        index_stage(plan.query, plan.stages[scan->input.index], columns);
      } else {
        plan.source_lookups.emplace(scan->input.index, columns);
      }
    }
  }
}

}  // namespace

void choose_indexes(Plan& plan) {
  for (Stage& stage : plan.stages) {
    if (stage.rule == Rule::Recompute) continue;
    index_inputs(plan, stage);
    if (const auto below = rereads_groups(stage) ? stage_holding_keys(*stage.body) : std::nullopt)
      index_groups(plan.stages[*below], group_keys(*stage.body));
    if (stage.rule == Rule::Reach && &stage != &plan.stages.back()) index_reach(plan.query, stage);
    const auto* order = stage.body->as<Order>();
    if (order != nullptr && order->keys.empty()) index_order(plan, stage, *order);
    const auto* aggregate = stage.body->as<Aggregate>();
    if (stage.rule == Rule::Accumulate && aggregate->keys.empty()) index_extremes(plan, stage, *aggregate);
  }
}

}  // namespace pg_trickle::delta
