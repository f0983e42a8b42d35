#include "pg_trickle/delta/indexes.hpp"
#include "pg_trickle/delta/correlation.hpp"

#include <algorithm>

namespace pg_trickle::delta {
namespace {

// The leaf that each column comes from, through what is computed from one leaf alone.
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
      for (const ColumnId column : node->columns) found[column] = node;
    }
  }
  return found;
}

void look_up_source(Plan& plan, int source, const ColumnList& columns) {
  SourceLookup lookup{source, {}};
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

// Goes down to the tables that `wanted` are columns of.
void index_below(Plan& plan, const Rel& rel, const std::set<ColumnList>& wanted) {
  if (const Scan* scan = scan_under(rel)) {
    const bool source = scan->input.kind == Input::Source;
    const ColumnSet held = source ? rel->columns : set_of(scan->columns);
    for (ColumnList columns : wanted) {
      std::erase_if(columns, [&](ColumnId column) { return !held.contains(column); });
      if (columns.empty()) continue;
      source ? look_up_source(plan, scan->input.index, columns)
             : index_stage(plan.query, plan.stages[scan->input.index], columns);
    }
    return;
  }
  const auto* all = rel->as<Union>();
  for (size_t i = 0; i < rel->inputs.size(); ++i) {
    std::set<ColumnList> below = wanted;
    for (const ColumnList& columns : all != nullptr ? wanted : std::set<ColumnList>{})
      below.insert(all->in_branch(all->branches[i], columns));
    index_below(plan, rel->inputs[i], below);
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

bool is_among(const Query& query, const IndexKey& key, const ColumnList& columns) {
  return std::ranges::any_of(
      columns, [&](ColumnId column) { return query.columns[column].source_name == key.column; });
}

}  // namespace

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

std::set<ColumnList> join_columns(const Rel& rel) {
  std::map<ColumnId, const Node*> origin = origins(rel);
  std::map<std::pair<const Node*, const Node*>, ColumnSet> ties;
  for (const Node* node : nodes(rel)) {
    for (const Expr* expr : expressions(node->op)) {
      for (const ColumnId column : expr->sought) {
        const ColumnSet others = expr->uses - ColumnSet{column};
        const Node* other = others.empty() ? nullptr : origin[*others.begin()];
        if (other != origin[column]) ties[{origin[column], other}].insert(column);
      }
    }
  }
  std::set<ColumnList> lists;
  for (const auto& tie : ties) lists.insert(list_of(tie.second));
  return lists;
}

void index_inputs(Plan& plan, const Stage& stage, const std::set<ColumnList>& more) {
  std::set<ColumnList> wanted = join_columns(stage.body);
  wanted.insert(more.begin(), more.end());
  for (const Node* node : nodes(stage.body)) {
    if (const auto* test = node->as<BoundTest>()) wanted.insert({test->operand});
  }
  index_below(plan, stage.body, wanted);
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

bool serves(const Query& query, const SourceLookup& lookup) {
  return (lookup.equal.empty() && lookup.order.empty()) ||
         std::ranges::any_of(query.sources[lookup.source].indexes,
                             [&](const SourceIndex& index) { return serves(query, index, lookup); });
}

std::vector<std::pair<int, std::string>> missing_indexes(const Plan& plan) {
  Query query = plan.query;  // as it is once the advice so far is taken
  std::vector<SourceLookup> lookups(plan.source_lookups.begin(), plan.source_lookups.end());
  // The index for a demanding lookup often serves the others.
  std::ranges::stable_sort(lookups, std::greater<>(), [](const SourceLookup& lookup) {
    return std::tuple(lookup.where.empty() && !lookup.order.empty(), lookup.order.size(),
                      lookup.equal.size());
  });

  std::vector<std::pair<int, std::string>> missing;
  for (const SourceLookup& lookup : lookups) {
    if (serves(query, lookup)) continue;
    SourceIndex index{.keys = {}, .where = lookup.where};
    Strings items;
    for (const SortKey& key : ascending(lookup.equal) + lookup.order) {
      const std::string& column = query.columns[key.column].source_name;
      if (column.empty() || query.type(key.column).less.empty()) break;
      index.keys.push_back({column, key.descending, key.nulls_first});
      items.push_back(column + key.direction());
    }
    if (items.empty()) continue;
    query.sources[lookup.source].indexes.push_back(index);
    Strings where;
    for (const auto& conjunct : index.where) where.push_back(conjunct.first);
    missing.emplace_back(lookup.source, fmt::format("({}){}{}", joined(items), where.empty() ? "" : " WHERE ",
                                                    joined(where, " AND ")));
  }
  return missing;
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
