// An aggregate's support functions ask their caller, an Agg node, for memory that outlasts the call, and
// refuse to run without one. This is as much of such a node as AggCheckCallContext() and its kin look at.
#include "pg_trickle/pg/internals.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::pg {

Value as_aggregate(Oid result_type, const std::function<Value(Node* caller)>& steps) {
  AggState caller{};
  caller.ss.ps.type = T_AggState;
  caller.curaggcontext = caller.tmpcontext = PG(CreateStandaloneExprContext());
  Value result;
  {
    const AllocateIn scratch(caller.tmpcontext->ecxt_per_tuple_memory);
    result = steps(node(&caller));
  }
  if (result) result = PG(datumCopy(*result, get_typbyval(result_type), get_typlen(result_type)));
  PG(FreeExprContext(caller.tmpcontext, true));
  return result;
}

}  // namespace pg_trickle::pg
