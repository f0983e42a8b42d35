#include "pg_trickle/lifting/aggregates.hpp"

namespace pg_trickle::lifting {

Aggref* aggregate_of(Oid function, Node* value, Node* filter) {
  return pg::call([&] {
    Aggref* call = makeNode(Aggref);
    call->aggfnoid = function;
    call->aggtype = get_func_rettype(function);
    call->aggstar = value == nullptr;
    if (value != nullptr) {
      call->args = lappend(NIL, makeTargetEntry(reinterpret_cast<Expr*>(value), 1, nullptr, false));
      call->aggargtypes = lappend_oid(NIL, exprType(value));
      call->inputcollid = exprCollation(value);
    }
    call->aggfilter = reinterpret_cast<Expr*>(filter);
    call->aggkind = AGGKIND_NORMAL;
    call->aggno = call->aggtransno = call->location = -1;
    return call;
  });
}

Aggref* over_no_rows(const Aggref* call) {
  Aggref* empty = pg::copy(call);
  for (TargetEntry* argument : pg::items<TargetEntry>(empty->args)) {
    Node* value = pg::node(argument->expr);
    argument->expr = &PG(makeNullConst(exprType(value), exprTypmod(value), exprCollation(value)))->xpr;
  }
  empty->aggfilter = reinterpret_cast<Expr*>(PG(makeBoolConst(false, false)));
  return empty;
}

}  // namespace pg_trickle::lifting
