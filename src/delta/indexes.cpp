#include "pg_trickle/delta/indexes.hpp"

#include <algorithm>

#include "pg_trickle/delta/correlation.hpp"
#include "pg_trickle/delta/lookups.hpp"

namespace pg_trickle::delta {
namespace {

void look_up_source(Plan& plan, const Rel& rows, const ColumnList& columns, const std::set<Input>& made_for) {
  SourceLookup lookup{.source = scan_under(rows)->input.index, .equal = {}, .made_for = made_for};
  for (const Node* node : nodes(rows)) {
    if (const auto* where = node->as<Filter>())
      lookup.kept.insert(where->condition.on_source.begin(), where->condition.on_source.end());
  }
  for (const ColumnId column : columns) {
    const Column& info = plan.query.columns[column];
    if (info.monotone && lookup.order.empty()) {
      lookup.order = {{info.monotone->of}};
      lookup.any_null_order = true;
    } else if (!info.source_name.empty() && info.attnum != kPartitionAttnum &&
               info.type.index != IndexMethod::None) {
      lookup.equal.push_back(column);
    }
  }
  if (!lookup.equal.empty() || !lookup.order.empty()) plan.source_lookups.insert(lookup);
}

// Goes down to the tables of that kind that `wanted` are columns of.
void for_each_table(const Rel& rel, Input::Kind kind, const std::set<ColumnList>& wanted,
                    const std::function<void(const Rel&, const ColumnList&)>& visit) {
  if (const Scan* scan = scan_under(rel)) {
    const ColumnSet held = kind == Input::Source ? rel->columns : set_of(scan->columns);
    for (ColumnList columns : wanted) {
      std::erase_if(columns, [&](ColumnId column) { return !held.contains(column); });
      if (!columns.empty() && scan->input.kind == kind) visit(rel, columns);
    }
    return;
  }
  const auto* all = rel->as<Union>();
  for (size_t i = 0; i < rel->inputs.size(); ++i) {
    std::set<ColumnList> below;
    for (ColumnList columns : wanted) {
      for (ColumnId& column : columns) {
        if (all != nullptr && rel->columns.contains(column))
          column = all->in_branch(all->branches[i], {column})[0];
      }
      below.insert(columns);
    }
    for_each_table(rel->inputs[i], kind, below, visit);
  }
}

// A column that lies between two of another table's, beside the equalities with that table.
void index_bands(Plan& plan, const Rel& body) {
  std::map<ColumnId, const Node*> origin = origins(body);
  std::set<std::pair<ColumnId, const Node*>> above;
  std::set<std::pair<ColumnId, const Node*>> below;
  std::map<std::pair<const Node*, const Node*>, ColumnList> equal;
  for (const Node* node : nodes(body)) {
    for (const Expr* expr : expressions(node->op)) {
      if (const auto pair = expr->orders; pair && origin[pair->first] != origin[pair->second]) {
        below.emplace(pair->first, origin[pair->second]);
        above.emplace(pair->second, origin[pair->first]);
      }
      if (const auto pair = expr->equates) {
        equal[{origin[pair->first], origin[pair->second]}].push_back(pair->first);
        equal[{origin[pair->second], origin[pair->first]}].push_back(pair->second);
      }
    }
  }
  for (const auto& [column, other] : below) {
    if (above.contains({column, other})) index_range(plan, body, equal[{origin[column], other}], column);
  }
}

// Whether they are all results of a stage of groups, which its updates change.
bool are_results(const Stage& stage, const ColumnList& columns) {
  return stage.rule.traits().updates_in_place && (set_of(columns) & set_of(group_keys(*stage.body))).empty();
}

// Those that bounds test, and no other condition looks up.
ColumnSet only_bounded(const Rel& body) {
  ColumnSet operands;
  ColumnSet sought;
  for (const Node* node : nodes(body)) {
    if (const auto* test = node->as<BoundTest>()) operands.insert(test->operand);
    for (const Expr* expr : expressions(node->op)) sought.insert(expr->sought.begin(), expr->sought.end());
  }
  return operands - sought;
}

// An index on a result keeps updates from staying in place. So a stage gets one only for a lookup that is
// `needed`, because no key leads to the same rows.
void index_stages(Plan& plan, const Rel& body, const std::set<ColumnList>& wanted,
                  const std::map<ColumnList, std::set<Input>>& needed) {
  const auto stage_of = [&](const Rel& rows) -> Stage& { return plan.stages[scan_under(rows)->input.index]; };
  for_each_table(body, Input::Stage, wanted, [&](const Rel& rows, ColumnList columns) {
    Stage& stage = stage_of(rows);
    if (are_results(stage, columns)) return;
    if (stage.rule.traits().updates_in_place &&
        std::ranges::includes(set_of(columns), set_of(group_keys(*stage.body))))
      std::erase_if(columns, [&](ColumnId column) { return are_results(stage, {column}); });
    index_stage(plan.query, stage, columns);
  });
  const ColumnSet bounded = only_bounded(body);
  for (const auto& lookup : needed) {
    const bool is_once = lookup.first.size() == 1 && bounded.contains(lookup.first[0]);
    for_each_table(body, Input::Stage, {lookup.first}, [&](const Rel& rows, const ColumnList& columns) {
      Stage& stage = stage_of(rows);
      if (are_results(stage, columns) && !(is_once && index_if_it_pays(plan.query, stage, columns[0])))
        index_stage(plan.query, stage, columns);
    });
  }
}

bool is_among(const Query& query, const IndexKey& key, const ColumnList& columns) {
  return std::ranges::any_of(
      columns, [&](ColumnId column) { return query.columns[column].source_name == key.column; });
}

}  // namespace

void index_inputs(Plan& plan, const Stage& stage, const std::set<ColumnList>& more) {
  std::set<ColumnList> wanted = join_columns(stage.body);
  wanted.insert(more.begin(), more.end());
  // Any change can make a rule read a group, and so follow every tie.
  std::map<ColumnList, std::set<Input>> lookups;
  if (more.empty()) lookups = lookups_by_input(plan, stage.body);
  for (const ColumnList& columns : more.empty() ? more : wanted) lookups[columns] = {};
  index_stages(plan, stage.body, wanted, lookups);
  for (const auto& lookup : lookups) {
    for_each_table(stage.body, Input::Source, {lookup.first},
                   [&](const Rel& rows, const ColumnList& columns) {
                     look_up_source(plan, rows, columns, lookup.second);
                   });
  }
  index_bands(plan, stage.body);
}

void index_stage(const Query& query, Stage& stage, const ColumnList& equal, std::optional<ColumnId> range,
                 std::optional<ColumnId> where_null) {
  if (!range && stage.row_index.kind == Locator::Columns &&
      std::ranges::count(equal, stage.row_index.columns.front()) > 0)
    return;
  Index index{.where_null = where_null};
  for (const ColumnId column : equal) {
    if (query.type(column).index == IndexMethod::Btree &&
        index.columns.size() + (range ? 1 : 0) < kMaxIndexColumns)
      index.columns.push_back({column});
  }
  if (range && query.type(*range).index == IndexMethod::Btree) index.columns.push_back({*range});
  if (index.columns.empty() && !equal.empty())
    index = {query.type(equal[0]).index, {}, {{equal[0]}}, where_null};
  if (!index.columns.empty() && index.method != IndexMethod::None) stage.indexes.insert(index);
}

bool index_if_it_pays(const Query& query, Stage& stage, ColumnId column) {
  if (!are_results(stage, {column}) || query.type(column).index != IndexMethod::Btree) return false;
  stage.optional_indexes.insert({.columns = {{column}}});
  return true;
}

SortKeys indexable_prefix(const Query& query, const SortKeys& order) {
  SortKeys prefix;
  for (const SortKey& key : order) {
    if (query.type(key.column).index != IndexMethod::Btree || !key.by_operator.empty() ||
        prefix.size() == kMaxIndexColumns)
      break;
    prefix.push_back(key);
  }
  return prefix;
}

void index_stage_by_group(const Query& query, Stage& stage, const ColumnList& keys, const SortKeys& order) {
  SortKeys columns = indexable_prefix(query, order);
  columns.erase(
      std::ranges::find_if(
          columns, [&](const SortKey& key) { return std::ranges::count(stage.columns, key.column) == 0; }),
      columns.end());
  const Locator& row = stage.row_index;
  const auto starts_with = [&](const SortKeys& longer) {
    return longer.size() >= columns.size() && std::equal(columns.begin(), columns.end(), longer.begin());
  };
  if (row.kind == Locator::KeyHash && row.columns == keys && starts_with(row.then)) return;
  if (keys.empty() &&
      (columns.empty() || (row.kind == Locator::Columns && row.columns == columns_of(columns) &&
                           columns.size() == 1 && columns[0].nulls_first == columns[0].descending)))
    return;
  if (std::ranges::any_of(stage.indexes, [&](const Index& other) {
        return other.hashed == keys && !other.where_null && starts_with(other.columns);
      }))
    return;
  stage.indexes.erase({.hashed = keys});
  stage.indexes.insert({.hashed = keys, .columns = columns});
}

ColumnList leading_columns(const Query& query, const SourceIndex& index, const ColumnList& columns) {
  ColumnList leading;
  for (const IndexKey& key : index.keys) {
    const auto column =
        std::ranges::find_if(columns, [&](ColumnId id) { return is_among(query, key, {id}); });
    if (column == columns.end()) break;
    leading.push_back(*column);
  }
  return leading;
}

bool serves(const Query& query, const SourceIndex& index, const SourceLookup& lookup) {
  const auto is_implied = [&](const auto& needed) {
    return std::ranges::any_of(lookup.where,
                               [&](const auto& known) { return known.second->implies(*needed.second); });
  };
  if (!std::ranges::all_of(index.where, is_implied)) return false;
  // Without an order, the leading column is taken to narrow the search enough.
  if (lookup.order.empty()) return lookup.equal.empty() || is_among(query, index.keys[0], lookup.equal);
  const auto next = std::ranges::find_if_not(
      index.keys, [&](const IndexKey& key) { return is_among(query, key, lookup.equal + lookup.pinned); });
  const auto equal = std::count_if(index.keys.begin(), next,
                                   [&](const IndexKey& key) { return is_among(query, key, lookup.equal); });
  const SortKey& first = lookup.order[0];
  return index.ordered && equal == std::ssize(lookup.equal) && next != index.keys.end() &&
         is_among(query, *next, {first.column}) &&
         (lookup.any_null_order ||
          (next->descending == first.descending) == (next->nulls_first == first.nulls_first));
}

bool serves(const Query& query, const SourceLookup& lookup) {
  return (lookup.equal.empty() && lookup.order.empty()) ||
         std::ranges::any_of(query.sources[lookup.source].indexes,
                             [&](const SourceIndex& index) { return serves(query, index, lookup); });
}

std::pair<std::string, std::string> index_definition(const Stage& stage, const Index& index,
                                                     const Strings& names) {
  const auto name_of = [&](ColumnId column) { return names.at(stage.position(column)); };
  Strings hashed;
  for (const ColumnId key : index.hashed) hashed.push_back(name_of(key));
  Strings items = hashed.empty() ? Strings{} : locate(Locator::KeyHash, hashed);
  for (const SortKey& key : index.columns) items.push_back(name_of(key.column) + key.direction());
  // With fastupdate, every lookup would have to read a list of pending entries.
  const char* form = index.method == IndexMethod::HashedText
                         ? "USING gin ({} pgtrickle_store.hashed_text_ops) WITH (fastupdate = off)"
                     : index.method == IndexMethod::Hash ? "USING hash ({})"
                                                         : "({})";
  return {fmt::format(fmt::runtime(form), joined(items)),
          index.where_null ? " WHERE " + name_of(*index.where_null) + " IS NULL" : ""};
}

}  // namespace pg_trickle::delta
