// Subqueries in expressions.
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/delta/sql.hpp"

namespace pg_trickle::analyze {
namespace {

using delta::Lookup;

// EXISTS (... LIMIT 1) is common, and the limit would only hide the subquery's shape.
Query* subquery_of(SubLink* link) {
  Query* query = castNode(Query, link->subselect);
  if (link->subLinkType != EXISTS_SUBLINK || query->limitOffset != nullptr ||
      constant_integer(query->limitCount).value_or(0) < 1)
    return query;
  query = pg::copy(query);
  query->limitCount = nullptr;
  return query;
}

// Whether the comparison is NULL exactly when an operand is.
bool is_plain_equality(Node* test) {
  if (!IsA(test, OpExpr)) return false;
  const OpExpr* comparison = castNode(OpExpr, test);
  return PG(op_strict(comparison->opno) &&
            op_mergejoinable(comparison->opno, exprType(static_cast<Node*>(linitial(comparison->args)))));
}

}  // namespace

// The sublink's comparison, with the subquery's columns in place of its parameters.
Node* Translator::bound_test(SubLink* link, const Table& candidates) {
  const std::function<Node*(Node*)> bind = [&](Node* node) {
    if (IsA(node, Param)) return placeholder(candidates.columns.at(castNode(Param, node)->paramid - 1));
    return IsA(node, SubLink) ? node : pg::replace_children(node, bind);
  };
  return bind(link->testexpr);
}

bool Translator::filter_by_sublink(Level& level, Node* condition, Rel& rows) {
  const bool negated = is_notclause(condition);
  Node* positive = negated ? pg::node(get_notclausearg(condition)) : condition;
  if (!IsA(positive, SubLink)) return false;
  auto* link = castNode(SubLink, positive);
  if (link->subLinkType != EXISTS_SUBLINK && (link->subLinkType != ANY_SUBLINK || negated)) return false;
  Table candidates = subquery(subquery_of(link), &level);
  if (link->testexpr != nullptr) {
    for (Node* part : conjuncts(bound_test(link, candidates)))
      candidates.rows = delta::filter(candidates.rows, {expression(level, part, rows)});
  }
  rows =
      delta::make_below_correlation(Lookup{negated ? Lookup::Anti : Lookup::Semi}, {rows, candidates.rows});
  return true;
}

ColumnId Translator::sublink(Level& level, SubLink* link, Rel& rows) {
  Table candidates = subquery(subquery_of(link), &level);
  Lookup lookup{Lookup::Exists, new_column(type_of(pg::node(link)))};
  if (link->subLinkType == EXPR_SUBLINK || link->subLinkType == ARRAY_SUBLINK) {
    lookup.kind = link->subLinkType == EXPR_SUBLINK ? Lookup::Scalar : Lookup::Array;
    lookup.result = candidates.columns.at(0);
    if (lookup.kind == Lookup::Array && !candidates.order.empty()) {
      candidates.rows = delta::make(delta::Order{sort_keys(candidates.order, types_)}, {candidates.rows});
    }
  } else if (link->subLinkType == ROWCOMPARE_SUBLINK) {
    lookup.kind = Lookup::Scalar;
    const delta::Expr test = expression(level, bound_test(link, candidates), rows);
    lookup.result = compute({BOOLOID}, test, candidates.rows);
  } else if (link->subLinkType != EXISTS_SUBLINK) {
    // x op ALL (s) is NOT (x negated-op ANY (s)).
    Node* test = resolve(level, bound_test(link, candidates), rows);
    if (link->subLinkType == ALL_SUBLINK) test = PG(negate_clause(test));
    lookup.kind = Lookup::Any;
    lookup.tests = {deparse(test)};
    const auto nullable =
        is_plain_equality(test) ? pg::items(castNode(OpExpr, test)->args) : std::vector<Node*>{test};
    for (Node* value : nullable) lookup.tests.push_back(delta::is_null(delta::sql("({})", deparse(value))));
  }
  rows = delta::make_below_correlation(lookup, {rows, candidates.rows});
  if (link->subLinkType != ALL_SUBLINK) return lookup.column;
  return compute({BOOLOID}, {"NOT " + delta::name(lookup.column), {lookup.column}}, rows);
}

}  // namespace pg_trickle::analyze
