// What the server prints in a way that reads back with another meaning.
#include "pg_trickle/analyze/analyze.hpp"
#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::analyze {
namespace {

void add_operators(const std::vector<Node*>& comparisons, std::vector<Oid>& operators) {
  for (Node* comparison : comparisons) {
    if (IsA(comparison, OpExpr)) operators.push_back(castNode(OpExpr, comparison)->opno);
  }
}

// These forms cannot say which schema their operator is in.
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
    add_operators(conjuncts(castNode(JoinExpr, node)->quals), operators);
  }
  return operators;
}

// It prints as ROW(...), whose fields are f1, f2 and so on.
bool is_row_with_own_names(Node* node) {
  if (!IsA(node, RowExpr)) return false;
  int position = 0;
  return std::ranges::any_of(pg::items(castNode(RowExpr, node)->colnames),
                             [&](Node* name) { return strVal(name) != fmt::format("f{}", ++position); });
}

}  // namespace

std::string lost_in_print(Query* query) {
  std::string lost;
  pg::walk(pg::node(query), [&](Node* node, int) {
    if (is_row_with_own_names(node)) lost = "the whole row of a USING alias";
    for (const Oid op : unqualified_operators(node)) {
      if (!PG(OperatorIsVisible(op)))
        lost = fmt::format("{}, whose schema is not on the search path", pg::operator_name(op));
    }
    return lost.empty();
  });
  return lost;
}

}  // namespace pg_trickle::analyze
