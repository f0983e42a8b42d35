// Sliding windows: comparisons of a row's value with a bound that depends on the clock alone.
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::analyze {
namespace {

// The bound must never be NULL, or there would be no band between its old and new value.
bool is_clock_bound(Node* tree) {
  const Stability moves = stability(tree);
  if (moves.why.empty() || !moves.only_clock) return false;
  bool plain = true;
  pg::walk(tree, [&](Node* node, int) {
    plain = plain && (IsA(node, List) || IsA(node, SQLValueFunction) || IsA(node, RelabelType) ||
                      IsA(node, CoerceViaIO) || (IsA(node, Const) && !castNode(Const, node)->constisnull) ||
                      IsA(node, NamedArgExpr) ||
                      (IsA(node, FuncExpr) && is_builtin(castNode(FuncExpr, node)->funcid)) ||
                      (IsA(node, OpExpr) && is_builtin(castNode(OpExpr, node)->opno)));
    return plain;
  });
  return plain;
}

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

}  // namespace

std::optional<ColumnId> Translator::clock_test(Level& level, OpExpr* comparison, Rel& rows) {
  if (comparison->opresulttype != BOOLOID || list_length(comparison->args) != 2) return std::nullopt;
  Node* operand = pg::items(comparison->args)[0];
  Node* bound = pg::items(comparison->args)[1];
  Oid op = comparison->opno;
  if (is_clock_bound(operand)) {
    std::swap(operand, bound);
    op = PG(get_commutator(op));
  }
  if (!is_clock_bound(bound) || !stability(operand).why.empty()) return std::nullopt;
  auto member = btree_membership(op);
  if (!member ||
      (comparison->inputcollid != InvalidOid && comparison->inputcollid != DEFAULT_COLLATION_OID)) {
    return std::nullopt;
  }
  // Local times do not sort as the instants they stand for when the clocks change.
  if (member->amoplefttype == TIMESTAMPTZOID) {
    bound = PG(coerce_to_common_type(nullptr, bound, TIMESTAMPTZOID, "comparison"));
    member->amoprighttype = TIMESTAMPTZOID;
  }
  const auto operator_for = [&](int16 strategy) {
    return pg::operator_name(
        PG(get_opfamily_member(member->amopfamily, member->amoplefttype, member->amoprighttype, strategy)));
  };
  const delta::ClockTest test{new_column({BOOLOID}),
                              expression(level, operand, rows),
                              operator_for(member->amopstrategy),
                              operator_for(BTGreaterEqualStrategyNumber),
                              operator_for(BTLessEqualStrategyNumber),
                              new_column(type_of(bound))};
  delta::Expr now = deparse(bound);
  now = {"SELECT " + now.sql};
  rows = delta::make_below_correlation(
      test, {rows, delta::make(delta::Generate{.select = now, .columns = {test.bound}, .clock = true})});
  return test.column;
}

}  // namespace pg_trickle::analyze
