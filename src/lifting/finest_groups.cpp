#include "columns.hpp"
#include "pg_trickle/lifting/keyed.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "values.hpp"

extern "C" {
#include <catalog/pg_constraint.h>
}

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

// The x of x = value, x <> value, x IS DISTINCT FROM value or x NOT IN (values); null for anything else.
Node* equated_operand(Node* node) {
  const auto* list = IsA(node, ScalarArrayOpExpr) ? castNode(ScalarArrayOpExpr, node) : nullptr;
  const auto* test = IsA(node, OpExpr) || IsA(node, DistinctExpr) ? reinterpret_cast<OpExpr*>(node) : nullptr;
  if (list == nullptr && test == nullptr) return nullptr;
  const Oid op = list != nullptr ? list->opno : test->opno;
  if (PG(get_mergejoin_opfamilies(op) == NIL && get_mergejoin_opfamilies(get_negator(op)) == NIL))
    return nullptr;
  const std::vector<Node*> sides = pg::items(list != nullptr ? list->args : test->args);
  if (is_value(sides[0]) == is_value(sides[1])) return nullptr;
  return without_relabeling(sides[is_value(sides[0]) ? 1 : 0]);
}

// Whether the level groups by the primary key of the column's table.
bool follows_from_groups(const Query* level, const Var* column) {
  const RangeTblEntry* entry = rt_fetch(column->varno, level->rtable);
  List* constraints = NIL;
  return entry->rtekind == RTE_RELATION && column->varattno > 0 &&
         PG(check_functional_grouping(entry->relid, column->varno, 0,
                                      get_sortgrouplist_exprs(level->groupClause, level->targetList),
                                      &constraints));
}

// A key with a value for almost every row, such as a time or an amount, would leave nothing to add up.
bool has_few_values(const Query* level, Node* node) {
  if (IsA(node, Var) && follows_from_groups(level, castNode(Var, node))) return true;
  if (is_among(level->groupClause, level, node)) return true;
  if (!IsA(node, Var) && !IsA(node, FuncExpr)) return false;
  const Oid type = PG(getBaseType(exprType(node)));
  return type == DATEOID || type == BOOLOID || PG(type_is_enum(type));
}

// Adds the keys from which the reader can compute the condition. False if there are none such.
bool add_keys_of(const Query* level, Node* condition, std::vector<Node*>& keys) {
  if (!is_portable(condition)) return false;
  std::vector<Node*> found;
  pg::walk(condition, [&](Node* node, int) {
    if (IsA(node, List)) return true;
    Node* key = has_few_values(level, node) ? node : equated_operand(node);
    if (key == nullptr || !could_be_key(key) || !has_one_spelling(key)) return true;
    found.push_back(key);
    return false;
  });
  bool is_covered = true;
  pg::walk(condition, [&](Node* node, int) {
    if (std::ranges::any_of(found, [&](Node* key) { return PG(equal(key, node)); })) return false;
    is_covered = is_covered && !IsA(node, Var);
    return is_covered;
  });
  if (is_covered) keys.insert(keys.end(), found.begin(), found.end());
  return is_covered;
}

// For the conditions of its WHERE, its joins and its tables' policies that cannot be anchors.
std::vector<Node*> filtering_keys(Query* level) {
  std::vector<Node*> keys;
  for (Node** place : qualifications_of(level)) {
    for (Node* condition : analyze::conjuncts(*place)) {
      if (Node* column = listed_column(condition)) {
        keys.push_back(column);
      } else if (outside_value_in(condition) != nullptr && !as_equality(condition)) {
        add_keys_of(level, condition, keys);
      }
    }
  }
  for (const RangeTblEntry* entry : pg::items<RangeTblEntry>(level->rtable)) {
    for (Node* condition : analyze::conjuncts(pg::conjunction_of(pg::items(entry->securityQuals)))) {
      if (Node* column = listed_column(condition)) keys.push_back(column);
    }
  }
  return keys;
}

}  // namespace

Query* finest_groups(Query* level) {
  if (!pg::is_aggregated(*level)) return nullptr;
  std::vector<Node*> keys = filtering_keys(level);
  std::vector<Node*> distinct_values;
  std::vector<Node*> outputs;
  bool adds_up = true;
  const auto collect = [&](Node* node, int) {
    if (IsA(node, Query) || is_among(level->groupClause, level, node)) return false;
    if (IsA(node, Var) && follows_from_groups(level, castNode(Var, node))) outputs.push_back(node);
    if (!IsA(node, Aggref)) return true;
    Aggref* call = pg::copy(castNode(Aggref, node));
    if (outside_value_in(pg::node(call->aggfilter)) != nullptr &&
        add_keys_of(level, pg::node(call->aggfilter), keys))
      call->aggfilter = nullptr;
    if (Node* value = distinct_value(call)) {
      distinct_values.push_back(value);
    } else {
      const std::vector<Node*> parts = parts_of(call);
      adds_up = adds_up && !parts.empty();
      outputs.insert(outputs.end(), parts.begin(), parts.end());
    }
    return false;
  };
  for (Node* tree : {pg::node(level->targetList), level->havingQual}) pg::walk(tree, collect);
  if (!adds_up || (keys.empty() && level->groupingSets == NIL)) return nullptr;
  std::ranges::copy(pg::items(PG(get_sortgrouplist_exprs(level->groupClause, level->targetList))),
                    std::back_inserter(keys));
  keys.insert(keys.end(), distinct_values.begin(), distinct_values.end());

  Query* finest = pg::copy(level);
  finest->targetList = finest->groupClause = finest->groupingSets = NIL;
  finest->windowClause = finest->distinctClause = finest->sortClause = NIL;
  finest->havingQual = finest->limitCount = finest->limitOffset = nullptr;
  finest->hasWindowFuncs = finest->hasDistinctOn = finest->hasTargetSRFs = finest->groupDistinct = false;
  finest->limitOption = Query{}.limitOption;
  finest->hasAggs = true;
  for (Node* key : keys) add_key(finest, key);
  for (Node* output : outputs) expose(finest, output);
  return finest;
}

}  // namespace pg_trickle::lifting
