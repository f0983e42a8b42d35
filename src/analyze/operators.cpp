// Where SQL has no way to name an operator's schema.
#include "pg_trickle/analyze/analyze.hpp"

namespace pg_trickle::analyze {
namespace {

void add_operators(const std::vector<Node*>& comparisons, std::vector<Oid>& operators) {
  for (Node* comparison : comparisons) {
    if (IsA(comparison, OpExpr)) operators.push_back(castNode(OpExpr, comparison)->opno);
  }
}

std::vector<Oid> unqualified_operators(Node* node) {
  std::vector<Oid> operators;
  if (IsA(node, DistinctExpr) || IsA(node, NullIfExpr)) {
    operators.push_back(reinterpret_cast<OpExpr*>(node)->opno);
  } else if (IsA(node, RowCompareExpr)) {
    operators = pg::oids(castNode(RowCompareExpr, node)->opnos);
  } else if (IsA(node, CaseExpr) && castNode(CaseExpr, node)->arg != nullptr) {
    for (const CaseWhen* branch : pg::items<CaseWhen>(castNode(CaseExpr, node)->args))
      add_operators({pg::node(branch->expr)}, operators);
  } else if (IsA(node, JoinExpr) && castNode(JoinExpr, node)->usingClause != NIL) {
    auto* condition = reinterpret_cast<::Expr*>(castNode(JoinExpr, node)->quals);
    add_operators(pg::items(PG(make_ands_implicit(condition))), operators);
  }
  return operators;
}

}  // namespace

Oid operator_off_the_path(Query* query) {
  Oid found = InvalidOid;
  pg::walk(pg::node(query), [&](Node* node, int) {
    for (const Oid op : unqualified_operators(node)) {
      if (!PG(OperatorIsVisible(op))) found = op;
    }
    return found == InvalidOid;
  });
  return found;
}

}  // namespace pg_trickle::analyze
