// GROUP BY and grouping sets.
#include "pg_trickle/analyze/translator.hpp"

extern "C" {
#include <parser/parse_agg.h>
}

namespace pg_trickle::analyze {
namespace {

using delta::AggregateCall;

std::set<int> integers(const List* list) {
  std::set<int> values;
  for (int i = 0; i < list_length(list); ++i) values.insert(list_nth_int(list, i));
  return values;
}

std::string grouping_value(const GroupingFunc& call, const std::set<int>& set) {
  int bits = 0;
  for (int i = 0; i < list_length(call.refs); ++i)
    bits = bits * 2 + (set.contains(list_nth_int(call.refs, i)) ? 0 : 1);
  return std::to_string(bits);
}

}  // namespace

std::vector<Node*> find_all(Node* tree, NodeTag tag) {
  std::vector<Node*> found;
  pg::walk(tree, [&](Node* node, int) {
    if (nodeTag(node) != tag) return !IsA(node, Query);
    if (std::ranges::none_of(found, [&](Node* other) { return PG(equal(node, other)); }))
      found.push_back(node);
    return false;
  });
  return found;
}

void Translator::group(Level& level, Rel& rows) {
  Query* query = level.query;
  Node* outputs = pg::node(pg::list_of<Node>({pg::node(query->targetList), query->havingQual}));
  std::vector<Node*> key_expressions;
  for (SortGroupClause* clause : pg::items<SortGroupClause>(query->groupClause)) {
    key_expressions.push_back(PG(get_sortgroupclause_expr(clause, query->targetList)));
  }
  if (query->hasTargetSRFs) expand_sets(level, pg::node(pg::list_of(key_expressions)), rows);
  if (query->groupingSets != NIL) separate_keys(level, rows);
  const std::vector<OrderedBy> keys = clause_columns(level, query->groupClause, rows);

  delta::Aggregate aggregate;
  std::vector<std::pair<Node*, ColumnId>> results;
  for (size_t i = 0; i < keys.size(); ++i) {
    const ColumnId key = keys[i].column;
    const Oid equality = PG(lookup_type_cache(types_[key].type, TYPECACHE_EQ_OPR))->eq_opr;
    if (keys[i].clause->eqop != equality)
      throw Unsupported("grouping by an operator that is not the type's own");
    if (std::ranges::count(aggregate.keys, key) == 0) aggregate.keys.push_back(key);
    if (!IsA(key_expressions[i], Const)) results.emplace_back(key_expressions[i], key);
  }
  for (Node* call : find_all(outputs, T_Aggref)) {
    if (castNode(Aggref, call)->agglevelsup != 0) continue;
    aggregate.calls.push_back(aggregate_call(level, castNode(Aggref, call), rows));
    results.emplace_back(call, aggregate.calls.back().column);
  }
  level.computed = results;
  level.input_order.clear();
  add_dependent_columns(level, outputs, aggregate);
  rows = grouping_sets(level, outputs, aggregate, rows);
}

// One column can be selected twice, here or by a subquery. A grouping set may leave out one and keep the
// other.
void Translator::separate_keys(Level& level, Rel& rows) {
  std::map<ColumnId, Node*> seen;
  for (SortGroupClause* clause : pg::items<SortGroupClause>(level.query->groupClause)) {
    TargetEntry* entry = PG(get_sortgroupclause_tle(clause, level.query->targetList));
    const ColumnId key = target(level, entry, rows);
    const auto [first, is_new] = seen.try_emplace(key, pg::node(entry->expr));
    if (is_new) continue;
    const Node* earlier = first->second;
    const ColumnId copy = level.targets[entry->resno] =
        compute(TypeId(types_[key]), delta::reference(key), rows);
    const Var* var = IsA(entry->expr, Var) ? castNode(Var, entry->expr) : nullptr;
    if (var != nullptr && var->varlevelsup == 0 && !PG(equal(earlier, var)))
      level.columns.at(var->varno).at(var->varattno) = copy;
  }
}

// Columns that need not be grouped, because their table's primary key is.
void Translator::add_dependent_columns(Level& level, Node* outputs, delta::Aggregate& aggregate) {
  const auto add = [&](ColumnId& column) {
    if (column == kNoColumn || std::ranges::count(aggregate.keys, column) > 0 ||
        std::ranges::count(aggregate.calls, column, &AggregateCall::column) > 0) {
      return;
    }
    if (level.query->constraintDeps == NIL) throw Unsupported("an aggregate of an outer query");
    if (query_.type(column).equals.empty() || level.query->groupingSets != NIL) {
      aggregate.calls.push_back(any_value(new_column(TypeId(types_[column])), column, ""));
      column = aggregate.calls.back().column;
    } else {
      aggregate.keys.push_back(column);
    }
  };
  pg::walk(outputs, [&](Node* node, int depth) {
    if (depth == 0 &&
        std::ranges::any_of(level.computed, [&](const auto& c) { return PG(equal(c.first, node)); })) {
      return false;
    }
    if (!IsA(node, Var) || static_cast<int>(castNode(Var, node)->varlevelsup) != depth) return true;
    Var var = *castNode(Var, node);
    var.varlevelsup = 0;
    if (var.varattno < 0) throw Unsupported("a system column");
    ColumnList& columns = level.columns.at(var.varno);
    if (is_made_of_fields(level, var)) std::ranges::for_each(columns, add);
    add(columns.at(var.varattno));
    return true;
  });
}

delta::AggregateCall Translator::any_value(ColumnId column, ColumnId of, const std::string& filter) {
  return {column, {fmt::format("pgtrickle_store.any_value({}){}", delta::name(of), filter), {of}}};
}

// Each grouping set is an aggregate of its own, with NULL for the keys that it leaves out.
Rel Translator::grouping_sets(Level& level, Node* outputs, const delta::Aggregate& all, const Rel& rows) {
  Query* query = level.query;
  const std::vector<Node*> grouping_calls = find_all(outputs, T_GroupingFunc);
  ColumnList grouping_columns;
  for (Node* call : grouping_calls) {
    grouping_columns.push_back(new_column({INT4OID}));
    level.computed.emplace_back(call, grouping_columns.back());
  }
  if (query->groupingSets == NIL) {
    delta::Map zeros;
    for (const ColumnId column : grouping_columns) zeros.columns.push_back({column, {"0"}});
    return delta::make(zeros, {delta::make(all, {rows})});
  }
  const List* sets = PG(expand_grouping_sets(query->groupingSets, query->groupDistinct, kMaxGroupingSets));
  if (sets == NIL) throw Unsupported(fmt::format("more than {} grouping sets", kMaxGroupingSets));
  const Rel input = delta::share(rows);
  std::vector<Rel> branches;
  for (const List* members : pg::items<List>(sets)) {
    const std::set<int> set = integers(members);
    delta::ColumnSet keys;
    for (const int reference : set) {
      keys.insert(level.targets.at(PG(get_sortgroupref_tle(reference, query->targetList))->resno));
    }
    delta::Map rest;
    for (const ColumnId key : all.keys) {
      if (!keys.contains(key))
        rest.columns.push_back({key, {query_.type(key).null + query_.type(key).collate}});
    }
    for (size_t i = 0; i < grouping_calls.size(); ++i) {
      rest.columns.push_back(
          {grouping_columns[i], {grouping_value(*castNode(GroupingFunc, grouping_calls[i]), set)}});
    }
    branches.push_back(
        delta::make(rest, {delta::make(delta::Aggregate{delta::list_of(keys), all.calls}, {input})}));
  }
  return delta::united(delta::list_of(branches[0]->columns), branches);
}

}  // namespace pg_trickle::analyze
