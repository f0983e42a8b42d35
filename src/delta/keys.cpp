#include "pg_trickle/delta/keys.hpp"

#include <algorithm>

namespace pg_trickle::delta {
namespace {

constexpr size_t kMaxKeyColumns = 8;

// A row is identified once all of `parts` are known. Each stands for one input's row, as a negative column.
struct Dependencies {
  std::vector<std::pair<ColumnSet, ColumnSet>> rules;
  ColumnSet parts;
  std::map<int, std::vector<int>> more_keys;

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

std::vector<ColumnSet> source_keys(const Query& query, const Scan& scan, const Dependencies& known = {}) {
  std::vector<std::vector<int>> unique = query.sources[scan.input.index].unique_keys;
  if (known.more_keys.contains(scan.input.index)) unique.push_back(known.more_keys.at(scan.input.index));
  std::vector<ColumnSet> keys;
  for (const std::vector<int>& attnums : unique) {
    ColumnSet key;
    for (const ColumnId column : scan.columns) {
      if (std::ranges::count(attnums, query.columns[column].attnum) > 0) key.insert(column);
    }
    if (key.size() == attnums.size()) keys.push_back(key);
  }
  return keys;
}

std::vector<ColumnSet> scan_keys(const Plan& plan, const Scan& scan, const Dependencies& known) {
  if (scan.input.kind == Input::Source) return source_keys(plan.query, scan, known);
  const auto& key = plan.stages[scan.input.index].unique_key;
  return key ? std::vector{set_of(*key)} : std::vector<ColumnSet>{};
}

void gather(const Plan& plan, const Rel& rel, Dependencies& found) {
  const auto* order = rel->as<Order>();
  if (const auto* scan = rel->as<Scan>()) return found.add_part(scan_keys(plan, *scan, found), rel->columns);
  if (rel->inputs.empty() || rel->is<Union, Recursive, Shared>()) return found.add_part({}, rel->columns);
  if (rel->is<Aggregate>() ||
      (order != nullptr && !order->keys.empty() && !(order->top && order->top->rank))) {
    return found.add_part({set_of(group_keys(*rel))}, rel->columns);
  }
  const bool outer = rel->is<LeftJoin>();
  for (const Expr* expr : expressions(rel->op)) {
    if (!expr->equates || (!outer && !rel->is<Filter>())) continue;
    const auto [a, b] = *expr->equates;
    if (!outer || rel->inputs[1]->columns.contains(b)) found.rules.push_back({{a}, {b}});
    if (!outer || rel->inputs[1]->columns.contains(a)) found.rules.push_back({{b}, {a}});
  }
  gather(plan, rel->inputs[0], found);
  if (outer || rel->is<Join>()) gather(plan, rel->inputs[1], found);
}

// Which values decide others. Unlike the rules of gather(), these hold among the keys of a group too.
void gather_values(const Query& query, const Rel& rel, Dependencies& found) {
  if (!rel->free.empty() || rel->is<Union, Recursive, Shared>()) return;
  for (const Rel& input : rel->inputs) gather_values(query, input, found);
  if (const auto* scan = rel->as<Scan>()) {
    for (const ColumnSet& key : source_keys(query, *scan, found)) found.rules.emplace_back(key, rel->columns);
  } else if (const auto* map = rel->as<Map>()) {
    for (auto& [from, to] : found.rules) {
      for (const Computed& computed : map->columns) {
        const ColumnSet& uses = computed.value.uses;
        if (!uses.empty() && computed.value.unstable.empty() && std::ranges::includes(to, uses))
          to.insert(computed.column);
      }
    }
  } else if (const auto* kept = rel->as<Filter>(); kept != nullptr && kept->condition.equates) {
    const auto [a, b] = *kept->condition.equates;
    found.rules.insert(found.rules.end(), {{{a}, {b}}, {{b}, {a}}});
  } else if (const auto* outer = rel->as<LeftJoin>(); outer != nullptr && outer->on.size() == 1) {
    const auto [a, b] = outer->on[0].equates.value_or(std::pair(outer->marker, outer->marker));
    const ColumnSet& right = rel->inputs[1]->columns;
    if (right.contains(a) != right.contains(b))
      found.rules.push_back({{right.contains(a) ? b : a}, {right.contains(a) ? a : b}});
  }
}

std::optional<ColumnList> least_key(const Dependencies& dependencies, const ColumnList& columns) {
  ColumnSet key = set_of(columns);
  if (!dependencies.identified_by(key)) return std::nullopt;
  for (const ColumnId column : ColumnList(columns.rbegin(), columns.rend())) {
    if (dependencies.identified_by(key - ColumnSet{column})) key.erase(column);
  }
  return list_of(key);
}

// A row that only moves up or down a top is then updated. Its rank is left out where its group and its sort
// keys tell nearly as much, so that few rows share an identity.
ColumnList without_ranks(const Plan& plan, ColumnList columns) {
  constexpr int64_t kMaxTiedRows = 100;
  for (const Stage& stage : plan.stages) {
    const auto* order = stage.body->as<Order>();
    if (order == nullptr || !order->top || !order->top->rank) continue;
    if ((order->top->counting != Top::Rows || order->top->count <= kMaxTiedRows) &&
        std::ranges::includes(set_of(columns), set_of(order->keys + columns_of(order->sort))))
      std::erase(columns, *order->top->rank);
  }
  return columns;
}

Locator identity(const Plan& plan, const Stage& stage) {
  if (!stage.unique_key) return {Locator::RowHash, without_ranks(plan, stage.columns)};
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
  Dependencies dependencies;
  gather(plan, stage.body, dependencies);
  stage.unique_key = least_key(dependencies, stage.columns);
  stage.identity = stage.row_index = identity(plan, stage);
}

void borrow_key(const Stage& from, Stage& to) {
  if (!from.unique_key) return;
  ColumnList key;
  for (const ColumnId column : *from.unique_key) key.push_back(to.columns[from.position(column)]);
  to.identity = to.row_index = {Locator::RowHash, key};
}

std::optional<ColumnList> result_key(const Plan& plan, const std::map<int, std::vector<int>>& more_keys) {
  Dependencies dependencies{.rules = {}, .parts = {}, .more_keys = more_keys};
  gather_values(plan.query, plan.as_written, dependencies);
  gather(plan, plan.as_written, dependencies);
  const auto key = least_key(dependencies, plan.query.outputs);
  return key ? key : plan.stages.back().unique_key;
}

bool is_unique(const Plan& plan, const Rel& rows, const ColumnSet& columns) {
  Dependencies dependencies;
  gather(plan, rows, dependencies);
  return dependencies.identified_by(columns);
}

ColumnSet never_null(const Plan& plan, const Rel& rows) {
  if (const auto* scan = rows->as<Scan>()) {
    if (scan->input.kind == Input::Stage)
      return never_null(plan, plan.stages[scan->input.index].body) & rows->columns;
    ColumnSet columns = rows->columns;
    std::erase_if(columns, [&](ColumnId column) { return !plan.query.columns[column].not_null; });
    return columns;
  }
  if (rows->inputs.empty() || rows->is<Union, Recursive>()) return {};
  const ColumnSet first = never_null(plan, rows->inputs[0]) & rows->columns;
  return rows->is<Join>() ? first | never_null(plan, rows->inputs[1]) : first;
}

std::optional<ColumnList> source_key(const Query& query, const Rel& rows) {
  const Scan* scan = scan_under(rows);
  const std::vector<ColumnSet> keys = scan != nullptr ? source_keys(query, *scan) : std::vector<ColumnSet>{};
  return keys.empty() ? std::nullopt : std::optional(list_of(keys.front()));
}

}  // namespace pg_trickle::delta
