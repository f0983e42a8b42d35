#include "columns.hpp"
#include "pg_trickle/lifting/keyed.hpp"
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

// What the aggregate can be computed from, over several groups.
std::vector<Node*> parts_of(Aggref* call) {
  static const std::map<Oid, Oid> sum_of_average = {
      {F_AVG_INT2, F_SUM_INT2},       {F_AVG_INT4, F_SUM_INT4},     {F_AVG_INT8, F_SUM_INT8},
      {F_AVG_NUMERIC, F_SUM_NUMERIC}, {F_AVG_FLOAT8, F_SUM_FLOAT8}, {F_AVG_INTERVAL, F_SUM_INTERVAL}};
  const auto sum = sum_of_average.find(call->aggfnoid);
  if (sum == sum_of_average.end()) return {pg::node(call)};
  return {with_function(call, sum->second), with_function(call, F_COUNT_ANY)};
}

}  // namespace

Query* finest_groups(Query* level) {
  if (!is_grouped(level)) return nullptr;
  Query* finest = pg::copy(level);
  std::vector<Node*> keys = pg::items(PG(get_sortgrouplist_exprs(finest->groupClause, finest->targetList)));
  const size_t groups = keys.size();
  for (Node** place : qualifications_of(finest)) {
    for (Node* condition : conjuncts_of(*place)) {
      if (Node* column = listed_column(condition)) keys.push_back(column);
    }
  }
  if (keys.size() == groups && level->groupingSets == NIL) return nullptr;
  finest->targetList = finest->groupClause = finest->groupingSets = NIL;
  finest->windowClause = finest->distinctClause = finest->sortClause = NIL;
  finest->havingQual = finest->limitCount = finest->limitOffset = nullptr;
  finest->hasWindowFuncs = finest->hasDistinctOn = finest->hasTargetSRFs = finest->groupDistinct = false;
  finest->limitOption = Query{}.limitOption;
  finest->hasAggs = true;
  for (Node* key : keys) add_key(finest, key);
  for (Node* tree : {pg::node(level->targetList), level->havingQual}) {
    pg::walk(tree, [&](Node* node, int) {
      for (Node* part : IsA(node, Aggref) ? parts_of(castNode(Aggref, node)) : std::vector<Node*>{})
        expose(finest, part);
      return !IsA(node, Query);
    });
  }
  return finest;
}

}  // namespace pg_trickle::lifting
