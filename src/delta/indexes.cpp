#include "pg_trickle/delta/indexes.hpp"

#include <fmt/ranges.h>

#include <algorithm>

namespace pg_trickle::delta {
namespace {

constexpr size_t kMaxIndexColumns = 3;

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
  return found;
}

std::set<ColumnList> in_branches(const Union& all, const std::set<ColumnList>& wanted) {
  std::set<ColumnList> found;
  for (const ColumnList& branch : all.branches) {
    for (const ColumnList& columns : wanted) found.insert(all.in_branch(branch, columns));
  }
  return found;
}

}  // namespace

void index_inputs(Plan& plan, const Stage& stage, const std::set<ColumnList>& more) {
  std::set<ColumnList> wanted = more;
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

void index_stage(const Query& query, Stage& stage, const ColumnList& columns,
                 std::optional<ColumnId> where_null) {
  const std::string where = where_null ? " WHERE " + stored_name(stage, *where_null) + " IS NULL" : "";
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

void index_stage_by_hash(Stage& stage, const ColumnList& keys) {
  if (stage.row_index == Locator{Locator::KeyHash, keys}) return;
  Strings stored;
  for (const ColumnId key : keys) stored.push_back(stored_name(stage, key));
  stage.indexes.insert("(" + locate(Locator::KeyHash, stored)[0] + ")");
}

void index_stage_in_order(const Query& query, Stage& stage, const std::vector<SortKey>& order) {
  Strings keys;
  for (const SortKey& key : order) {
    if (std::ranges::count(stage.columns, key.column) == 0 ||
        query.type(key.column).index != IndexMethod::Btree || key.direction.starts_with("USING") ||
        keys.size() == kMaxIndexColumns) {
      break;
    }
    keys.push_back(stored_name(stage, key.column) + " " + key.direction);
  }
  if (!keys.empty()) stage.indexes.insert("(" + joined(keys) + ")");
}

}  // namespace pg_trickle::delta
