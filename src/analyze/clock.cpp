// Values that are the same for every row and move by themselves: the time, and uncorrelated subqueries. Each
// is an input of one row. A comparison with one changes only for the rows between its old and new value.
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::analyze {
namespace {

bool varies_by_row(Node* tree) {
  return pg::contains(tree,
                      [](Node* node, int depth) {
                        if (IsA(node, Var))
                          return static_cast<int>(castNode(Var, node)->varlevelsup) >= depth;
                        return depth == 0 &&
                               (IsA(node, Aggref) || IsA(node, GroupingFunc) || IsA(node, WindowFunc) ||
                                IsA(node, CaseTestExpr) || IsA(node, Param));
                      }) ||
         PG(expression_returns_set(tree));
}

bool is_clock_value(Node* tree) {
  if (varies_by_row(tree) || PG(checkExprHasSubLink(tree))) return false;
  const Stability moves = stability(tree);
  return !moves.why.empty() && moves.only_clock;
}

bool is_bound(Node* tree) {
  return is_clock_value(tree) ||
         (!varies_by_row(tree) && PG(checkExprHasSubLink(tree)) && stability(tree).only_clock);
}

bool may_be_null(Node* bound) {
  return pg::contains(bound, [](Node* node, int) {
    if (IsA(node, Const)) return castNode(Const, node)->constisnull;
    if (IsA(node, FuncExpr)) return !is_builtin(castNode(FuncExpr, node)->funcid);
    if (IsA(node, OpExpr)) return !is_builtin(castNode(OpExpr, node)->opno);
    return !IsA(node, List) && !IsA(node, SQLValueFunction) && !IsA(node, RelabelType) &&
           !IsA(node, CoerceViaIO) && !IsA(node, NamedArgExpr);
  });
}

}  // namespace

Table Translator::clock(Node* tree) {
  const delta::Expr time = deparse(tree);
  auto known = std::ranges::find(clocks_, time, &std::pair<delta::Expr, Table>::first);
  if (known == clocks_.end()) {
    const delta::Generate row{.select = {"SELECT " + time.sql},
                              .columns = {new_column(type_of(tree))},
                              .clock = true,
                              .one_row = true};
    known = clocks_.insert(known, {time, {delta::share(delta::make(row)), row.columns}});
  }
  const ColumnList own{new_column(type_of(tree))};
  return {delta::rename(known->second.rows, known->second.columns, own), own};
}

std::optional<ColumnId> Translator::clock_column(Node* tree, Rel& rows) {
  const bool is_value = IsA(tree, FuncExpr) || IsA(tree, OpExpr) || IsA(tree, SQLValueFunction) ||
                        IsA(tree, CoerceViaIO) || IsA(tree, CaseExpr) || IsA(tree, CoalesceExpr) ||
                        IsA(tree, MinMaxExpr);
  if (!is_value || !is_clock_value(tree) || !describe_type(type_of(tree)).storable) return std::nullopt;
  const Table time = clock(tree);
  rows = delta::make_below_correlation(delta::Join{}, {rows, time.rows});
  return time.columns[0];
}

std::optional<ColumnId> Translator::compare_with_bound(Level& level, OpExpr* comparison, Rel& rows) {
  if (comparison->opresulttype != BOOLOID || list_length(comparison->args) != 2 || level.clock_in_place)
    return std::nullopt;
  Node* operand = pg::items(comparison->args)[0];
  Node* bound = pg::items(comparison->args)[1];
  Oid op = comparison->opno;
  if (!varies_by_row(operand)) {
    std::swap(operand, bound);
    op = PG(get_commutator(op));
  }
  // A column that is resolved already may belong to a subquery.
  if (!varies_by_row(operand) || !is_bound(bound) || !stability(operand).why.empty() ||
      pg::contains(operand,
                   [](Node* node, int) { return placeholder_column(node) || IsA(node, CaseTestExpr); }))
    return std::nullopt;
  auto member = btree_membership(op);
  if (!member ||
      (comparison->inputcollid != InvalidOid && comparison->inputcollid != DEFAULT_COLLATION_OID) ||
      PG(get_typtype(member->amoprighttype)) == TYPTYPE_PSEUDO)
    return std::nullopt;
  // Local times do not sort as the instants they stand for when the clocks change.
  if (member->amoplefttype == TIMESTAMPTZOID) {
    bound = PG(coerce_to_common_type(nullptr, bound, TIMESTAMPTZOID, "comparison"));
    member->amoprighttype = TIMESTAMPTZOID;
  }
  Table value{one_row(), {}};
  if (is_clock_value(bound)) {
    value = clock(bound);
  } else {
    value.columns = {column(level, bound, value.rows)};
  }
  if (!value.rows->free.empty()) return std::nullopt;
  const auto operator_for = [&](int16 strategy) {
    return pg::operator_name(
        PG(get_opfamily_member(member->amopfamily, member->amoplefttype, member->amoprighttype, strategy)));
  };
  const delta::BoundTest test{new_column({BOOLOID}),
                              column(level, operand, rows),
                              operator_for(member->amopstrategy),
                              operator_for(BTGreaterEqualStrategyNumber),
                              operator_for(BTLessEqualStrategyNumber),
                              value.columns[0],
                              may_be_null(bound)};
  rows = delta::make_below_correlation(test, {rows, value.rows});
  return test.column;
}

}  // namespace pg_trickle::analyze
