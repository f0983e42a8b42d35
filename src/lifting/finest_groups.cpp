#include "columns.hpp"
#include "pg_trickle/lifting/keyed.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "values.hpp"

namespace pg_trickle::lifting {
namespace {

// The column of `column IN (values)`, or null.
Node* listed_column(Node* condition) {
  const auto* test = IsA(condition, ScalarArrayOpExpr) ? castNode(ScalarArrayOpExpr, condition) : nullptr;
  if (test == nullptr || !test->useOr || PG(get_mergejoin_opfamilies(test->opno)) == NIL) return nullptr;
  const std::vector<Node*> sides = pg::items(test->args);
  return is_value(sides[1]) && outside_value_in(sides[1]) != nullptr && !is_value(sides[0]) &&
                 respects_groups(test->opno, test->inputcollid, sides[0])
             ? sides[0]
             : nullptr;
}

Node* with_function(const Aggref* call, Oid function) {
  Aggref* other = pg::copy(call);
  other->aggfnoid = function;
  other->aggtype = PG(get_func_rettype(function));
  return pg::node(other);
}

// What the aggregate can be computed from, over several groups; empty if nothing will do.
std::vector<Node*> parts_of(Aggref* call) {
  static const std::map<Oid, Oid> sum_of_average = {
      {F_AVG_INT2, F_SUM_INT2},       {F_AVG_INT4, F_SUM_INT4},     {F_AVG_INT8, F_SUM_INT8},
      {F_AVG_NUMERIC, F_SUM_NUMERIC}, {F_AVG_FLOAT8, F_SUM_FLOAT8}, {F_AVG_INTERVAL, F_SUM_INTERVAL}};
  if (call->aggfnoid >= FirstNormalObjectId || call->aggorder != NIL || call->aggdistinct != NIL) return {};
  if (const auto sum = sum_of_average.find(call->aggfnoid); sum != sum_of_average.end())
    return {with_function(call, sum->second), with_function(call, F_COUNT_ANY)};
  if (!pg::is_among(PG(get_func_name(call->aggfnoid)),
                    {"count", "sum", "min", "max", "bool_and", "bool_or", "every", "bit_and", "bit_or"}))
    return {};
  return {pg::node(call)};
}

// The x of count(DISTINCT x), which can be counted once it is among the keys; null for other aggregates.
Node* distinct_value(const Aggref* call) {
  if (call->aggdistinct == NIL || call->aggfilter != nullptr || list_length(call->args) != 1) return nullptr;
  Node* value = pg::node(linitial_node(TargetEntry, call->args)->expr);
  return has_one_spelling(value) && !is_value(value) ? value : nullptr;
}

// Those of its WHERE, its joins and its tables' policies.
std::vector<Node*> listed_columns(Query* level) {
  std::vector<Node*> filters;
  for (Node** place : qualifications_of(level)) filters.push_back(*place);
  for (const RangeTblEntry* entry : pg::items<RangeTblEntry>(level->rtable))
    std::ranges::copy(pg::items(entry->securityQuals), std::back_inserter(filters));
  std::vector<Node*> columns;
  for (Node* filter : filters) {
    for (Node* condition : conjuncts_of(filter)) {
      if (Node* column = listed_column(condition)) columns.push_back(column);
    }
  }
  return columns;
}

}  // namespace

Query* finest_groups(Query* level) {
  std::vector<Node*> keys = listed_columns(level);
  if (!is_grouped(level) || (keys.empty() && level->groupingSets == NIL)) return nullptr;
  std::ranges::copy(pg::items(PG(get_sortgrouplist_exprs(level->groupClause, level->targetList))),
                    std::back_inserter(keys));
  std::vector<Node*> aggregates;
  bool adds_up = true;
  const auto collect = [&](Node* node, int) {
    if (!IsA(node, Aggref)) return !IsA(node, Query);
    if (Node* value = distinct_value(castNode(Aggref, node))) {
      keys.push_back(value);
    } else {
      const std::vector<Node*> parts = parts_of(castNode(Aggref, node));
      adds_up = adds_up && !parts.empty();
      aggregates.insert(aggregates.end(), parts.begin(), parts.end());
    }
    return false;
  };
  for (Node* tree : {pg::node(level->targetList), level->havingQual}) pg::walk(tree, collect);
  if (!adds_up) return nullptr;

  Query* finest = pg::copy(level);
  finest->targetList = finest->groupClause = finest->groupingSets = NIL;
  finest->windowClause = finest->distinctClause = finest->sortClause = NIL;
  finest->havingQual = finest->limitCount = finest->limitOffset = nullptr;
  finest->hasWindowFuncs = finest->hasDistinctOn = finest->hasTargetSRFs = finest->groupDistinct = false;
  finest->limitOption = Query{}.limitOption;
  finest->hasAggs = true;
  for (Node* key : keys) add_key(finest, key);
  for (Node* aggregate : aggregates) expose(finest, aggregate);
  return finest;
}

}  // namespace pg_trickle::lifting
