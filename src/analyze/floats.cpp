#include "pg_trickle/analyze/rewrite.hpp"

#include "pg_trickle/analyze/rewrite.hpp"
#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/delta/moments.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/pg/store.hpp"

extern "C" {
#include <parser/parse_clause.h>
}

namespace pg_trickle::analyze {
namespace {

using delta::Moments;

List* moments_arguments(Oid function, const std::vector<Node*>& values) {
  const auto integer = [](int value) {
    return pg::node(PG(makeConst(INT4OID, -1, InvalidOid, sizeof(int32), Int32GetDatum(value), false, true)));
  };
  const Moments::Order order = Moments::order_for(function_name(function));
  return pg::list_of<Node>({integer(order), integer(1), converted(values[0], FLOAT8OID),
                            converted(order == Moments::Pairs ? values[1] : integer(0), FLOAT8OID)});
}

// statistic(name, moments)::type
Node* statistic(Oid function, Node* moments) {
  const Oid type = PG(get_func_rettype(function));
  const Datum name =
      pg::text_datum(function_name(function).append(type == FLOAT4OID ? Moments::kSinglePrecision : ""));
  List* arguments = pg::list_of<Node>(
      {pg::node(PG(makeConst(TEXTOID, -1, DEFAULT_COLLATION_OID, -1, name, false, false))), moments});
  const Oid call = pg::store_function("statistic");
  return converted(
      pg::node(PG(makeFuncExpr(call, FLOAT8OID, arguments, InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL))),
      type);
}

Node* exact_aggregate(Aggref* call) {
  std::vector<Node*> values;
  for (const TargetEntry* entry : pg::items<TargetEntry>(call->args)) values.push_back(pg::node(entry->expr));
  List* arguments = moments_arguments(call->aggfnoid, values);
  call->args = call->aggargtypes = call->aggorder = NIL;
  for (::Expr* value : pg::items<::Expr>(arguments)) {
    const auto position = static_cast<AttrNumber>(list_length(call->args) + 1);
    call->args = PG(lappend(call->args, makeTargetEntry(value, position, nullptr, false)));
    call->aggargtypes = PG(lappend_oid(call->aggargtypes, exprType(pg::node(value))));
  }
  if (call->aggdistinct != NIL)
    call->aggdistinct = PG(transformDistinctClause(make_parsestate(nullptr), &call->args, NIL, true));
  call->aggtype = BYTEAOID;
  return statistic(std::exchange(call->aggfnoid, pg::store_function("moments")), pg::node(call));
}

Node* exact_window(WindowFunc* call) {
  call->args = moments_arguments(call->winfnoid, pg::items(call->args));
  call->wintype = BYTEAOID;
  return statistic(std::exchange(call->winfnoid, pg::store_function("moments")), pg::node(call));
}

Node* exact(Node* tree, const Query* within) {
  if (IsA(tree, Query)) within = castNode(Query, tree);
  Node* node = pg::replace_children(tree, [&](Node* child) { return exact(child, within); });
  if (IsA(node, Aggref) && is_float_statistic(castNode(Aggref, node)->aggfnoid))
    return exact_aggregate(castNode(Aggref, node));
  if (!IsA(node, WindowFunc) || !is_float_statistic(castNode(WindowFunc, node)->winfnoid)) return node;
  const auto windows = pg::items<WindowClause>(within->windowClause);
  const WindowClause* window =
      *std::ranges::find(windows, castNode(WindowFunc, node)->winref, &WindowClause::winref);
  return window->orderClause == NIL ? exact_window(castNode(WindowFunc, node)) : node;
}

}  // namespace

bool is_float_statistic(Oid function) {
  if (!is_builtin(function)) return false;
  const pg::CatalogRow<FormData_pg_proc> row(PROCOID, function);
  return row->pronargs > 0 &&
         (row->proargtypes.values[0] == FLOAT4OID || row->proargtypes.values[0] == FLOAT8OID) &&
         Moments::order_for(NameStr(row->proname)) != Moments::None;
}

Query* with_exact_floats(Query* query) {
  const bool any = pg::contains(pg::node(query), [](Node* node, int) {
    return (IsA(node, Aggref) && is_float_statistic(castNode(Aggref, node)->aggfnoid)) ||
           (IsA(node, WindowFunc) && is_float_statistic(castNode(WindowFunc, node)->winfnoid));
  });
  return any ? castNode(Query, exact(pg::node(query), query)) : query;
}

}  // namespace pg_trickle::analyze
