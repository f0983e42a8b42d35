// What an index could do for a condition.
#include "pg_trickle/analyze/translator.hpp"

extern "C" {
#include <catalog/pg_opfamily.h>
}

namespace pg_trickle::analyze {
namespace {

Node* without_relabeling(Node* value) {
  while (IsA(value, RelabelType)) value = pg::node(castNode(RelabelType, value)->arg);
  return value;
}

// Whether the operator compares the value as its type's own index does.
bool compares_as_indexed(Oid op, Oid collation, Node* value) {
  return PG(op_in_opfamily(
             op, lookup_type_cache(getBaseType(exprType(value)), TYPECACHE_BTREE_OPFAMILY)->btree_opf)) &&
         PG(exprCollation(value)) == collation;
}

// Between other types, two values that differ can both equal a third.
bool is_transitive(const FormData_pg_amop& member) {
  return member.amoplefttype == member.amoprighttype || member.amopfamily == INTEGER_BTREE_FAM_OID;
}

}  // namespace

std::optional<FormData_pg_amop> btree_membership(Oid op) {
  std::optional<FormData_pg_amop> found;
  CatCList* list = PG(SearchSysCacheList1(AMOPOPID, ObjectIdGetDatum(op)));
  for (int i = 0; i < list->n_members && !found; ++i) {
    const auto* member = pg::form<FormData_pg_amop>(&list->members[i]->tuple);
    if (member->amopmethod == BTREE_AM_OID) found = *member;
  }
  ReleaseSysCacheList(list);
  return found;
}

void Translator::describe_condition(Node* resolved, delta::Expr& result) {
  const auto* any = IsA(resolved, ScalarArrayOpExpr) ? castNode(ScalarArrayOpExpr, resolved) : nullptr;
  if (result.uses.empty() || (any != nullptr ? !any->useOr : !IsA(resolved, OpExpr))) return;
  OpExpr* comparison = any != nullptr ? nullptr : castNode(OpExpr, resolved);
  const Oid op = any != nullptr ? any->opno : comparison->opno;
  const auto member = btree_membership(op);
  if (!member) return;
  const std::vector<Node*> sides = pg::items(any != nullptr ? any->args : comparison->args);
  const auto plain = [&](Node* side) {
    side = without_relabeling(side);
    return compares_as_indexed(op, PG(exprInputCollation(resolved)), side) ? placeholder_column(side)
                                                                           : std::nullopt;
  };
  const auto left = plain(sides[0]);
  const auto right = any != nullptr ? std::nullopt : plain(sides[1]);
  const bool equality = member->amopstrategy == BTEqualStrategyNumber;
  const bool ascending = member->amopstrategy < BTEqualStrategyNumber;
  if (result.uses.size() == 1) {
    if (any != nullptr || result.mentions > 1 || (!left && !right)) return;
    const ColumnId column = *result.uses.begin();
    if (equality && result.unstable.empty()) result.pins = column;
    const auto bound = types_[column].type == INT8OID ? constant_integer(sides[left ? 1 : 0]) : std::nullopt;
    const bool strict =
        member->amopstrategy == BTLessStrategyNumber || member->amopstrategy == BTGreaterStrategyNumber;
    if (bound && *bound > 0 && (equality || ascending == left.has_value()))
      result.at_most = *bound - (strict ? 1 : 0);
    return;
  }
  if (left && right && is_transitive(*member))
    (equality ? result.equates : result.orders) =
        equality || ascending ? std::pair(*left, *right) : std::pair(*right, *left);
  if (!equality) return;
  if (left) result.sought.insert(*left);
  if (right) result.sought.insert(*right);
  if (any == nullptr && !(left && right) && result.unstable.empty()) describe_equality(comparison, result);
}

void Translator::describe_equality(OpExpr* comparison, delta::Expr& result) {
  using delta::operator&;
  const auto is_indexed = [&](Node* side) {
    return compares_as_indexed(comparison->opno, comparison->inputcollid, side);
  };
  auto equality = std::make_shared<delta::Equality>();
  OpExpr* of_columns = pg::copy(comparison);
  for (const int i : {0, 1}) {
    Node* side = pg::items(comparison->args)[i];
    const bool is_column =
        placeholder_column(without_relabeling(side)) && is_indexed(without_relabeling(side));
    if (is_column) side = without_relabeling(side);
    if (!is_indexed(side) || PG(expression_returns_set(side) || type_is_rowtype(exprType(side)))) return;
    const ColumnId column =
        is_column ? placeholder_column(side).value_or(kNoColumn) : new_computed_column(side);
    equality->sides.at(i) = {column, deparse(side)};
    if (equality->sides.at(i).value.uses.empty() || !query_.type(column).storable) return;
    if (!is_column) lfirst(list_nth_cell(of_columns->args, i)) = placeholder(column);
  }
  if (!(equality->sides[0].value.uses & equality->sides[1].value.uses).empty()) return;
  equality->of_columns = deparse(pg::node(of_columns));
  result.equality = std::move(equality);
}

}  // namespace pg_trickle::analyze
