#include "pg_trickle/delta/keys.hpp"

#include <algorithm>

namespace pg_trickle::delta {
namespace {

constexpr size_t kMaxKeyColumns = 8;

// A row is identified once all of `parts` are known. Each stands for one input's row, as a negative column.
struct Dependencies {
  std::vector<std::pair<ColumnSet, ColumnSet>> rules;
  ColumnSet parts;

  void add_part(const std::vector<ColumnSet>& keys, const ColumnSet& columns) {
    const ColumnId part = -1 - static_cast<ColumnId>(parts.size());
    parts.insert(part);
    for (const ColumnSet& key : keys) rules.emplace_back(key, columns | ColumnSet{part});
  }

  [[nodiscard]] bool identified_by(ColumnSet known) const {
    for (size_t before = known.size() + 1; before != known.size();) {
      before = known.size();
      for (const auto& [from, to] : rules) {
        if (std::ranges::includes(known, from)) known.insert(to.begin(), to.end());
      }
    }
    return std::ranges::includes(known, parts);
  }
};

std::vector<ColumnSet> source_keys(const Query& query, const Scan& scan) {
  std::vector<ColumnSet> keys;
  for (const std::vector<int>& attnums : query.sources[scan.input.index].unique_keys) {
    ColumnSet key;
    for (const ColumnId column : scan.columns) {
      if (std::ranges::count(attnums, query.columns[column].attnum) > 0) key.insert(column);
    }
    if (key.size() == attnums.size()) keys.push_back(key);
  }
  return keys;
}

std::vector<ColumnSet> scan_keys(const Plan& plan, const Scan& scan) {
  if (scan.input.kind == Input::Source) return source_keys(plan.query, scan);
  const auto& key = plan.stages[scan.input.index].unique_key;
  return key ? std::vector{set_of(*key)} : std::vector<ColumnSet>{};
}

void gather(const Plan& plan, const Rel& rel, Dependencies& found) {
  const auto* order = rel->as<Order>();
  if (const auto* scan = rel->as<Scan>()) return found.add_part(scan_keys(plan, *scan), rel->columns);
  if (rel->inputs.empty() || rel->as<Union>() != nullptr || rel->as<Recursive>() != nullptr ||
      rel->as<Shared>() != nullptr)
    return found.add_part({}, rel->columns);
  if (rel->as<Aggregate>() != nullptr ||
      (order != nullptr && !order->keys.empty() && !(order->top && order->top->rank))) {
    return found.add_part({set_of(group_keys(*rel))}, rel->columns);
  }
  const bool outer = rel->as<LeftJoin>() != nullptr;
  for (const Expr* expr : expressions(rel->op)) {
    if (!expr->equates || (!outer && rel->as<Filter>() == nullptr)) continue;
    const auto [a, b] = *expr->equates;
    if (!outer || rel->inputs[1]->columns.contains(b)) found.rules.push_back({{a}, {b}});
    if (!outer || rel->inputs[1]->columns.contains(a)) found.rules.push_back({{b}, {a}});
  }
  gather(plan, rel->inputs[0], found);
  if (outer || rel->as<Join>() != nullptr) gather(plan, rel->inputs[1], found);
}

std::optional<ColumnList> unique_key(const Plan& plan, const Stage& stage) {
  Dependencies dependencies;
  gather(plan, stage.body, dependencies);
  ColumnSet key = set_of(stage.columns);
  if (!dependencies.identified_by(key)) return std::nullopt;
  for (const ColumnId column : ColumnList(stage.columns.rbegin(), stage.columns.rend())) {
    if (dependencies.identified_by(key - ColumnSet{column})) key.erase(column);
  }
  return list_of(key);
}

Locator identity(const Plan& plan, const Stage& stage) {
  if (!stage.unique_key) return {Locator::RowHash, stage.columns};
  const ColumnList& key = *stage.unique_key;
  const bool indexable =
      !key.empty() && key.size() <= kMaxKeyColumns && std::ranges::all_of(key, [&](ColumnId column) {
        const Type& type = plan.query.type(column);
        return type.exact && type.fixed_width && type.index == IndexMethod::Btree;
      });
  return {indexable ? Locator::Columns : Locator::RowHash, key};
}

}  // namespace

void choose_locators(const Plan& plan, Stage& stage) {
  stage.unique_key = unique_key(plan, stage);
  stage.identity = stage.row_index = identity(plan, stage);
}

bool is_unique(const Plan& plan, const Rel& rows, const ColumnSet& columns) {
  Dependencies dependencies;
  gather(plan, rows, dependencies);
  return dependencies.identified_by(columns);
}

std::optional<ColumnList> source_key(const Query& query, const Rel& rows) {
  const Scan* scan = scan_under(rows);
  const std::vector<ColumnSet> keys = scan != nullptr ? source_keys(query, *scan) : std::vector<ColumnSet>{};
  return keys.empty() ? std::nullopt : std::optional(list_of(keys.front()));
}

}  // namespace pg_trickle::delta
