// The statistics of an IMMEDIATE table quote its stored rows, so pg_stats must not show them to every reader.
#include "pg_trickle/immediate/paths.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/pg/store.hpp"

extern "C" {
#include <catalog/pg_statistic.h>
#include <optimizer/restrictinfo.h>
}

namespace pg_trickle::immediate {

void hide_statistics(PlannerInfo* root, RelOptInfo* rows) {
  const Oid parameter = OIDOID;
  const Oid function =
      GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum("may_see_stored_rows"),
                      PointerGetDatum(buildoidvector(&parameter, 1)),
                      ObjectIdGetDatum(pg::entry([] { return pg::store_schema(); })));
  if (function == InvalidOid) return;
  Var* table = makeVar(static_cast<int>(rows->relid), Anum_pg_statistic_starelid, OIDOID, -1, InvalidOid, 0);
  FuncExpr* call =
      makeFuncExpr(function, BOOLOID, lappend(NIL, table), InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL);
  RestrictInfo* condition = make_simple_restrictinfo(root, &call->xpr);
  condition->norm_selec = 1;
  rows->baserestrictinfo = lappend(rows->baserestrictinfo, condition);
  // The planner would not look for a call that must stay in the leader.
  if (root->glob->maxParallelHazard == PROPARALLEL_SAFE)
    root->glob->maxParallelHazard = PROPARALLEL_RESTRICTED;
}

// The server uses this flag for subqueries only.
void mark_as_stand_in(RangeTblEntry& table) { table.security_barrier = true; }

[[gnu::hot]] bool is_veiled(const RangeTblEntry& table) {
  return table.security_barrier && table.rtekind == RTE_RELATION &&
         !pg::entry([&] { return may_see_stored_rows(table.relid); });
}

PG_TRICKLE_FUNCTION(may_see_stored_rows) { return BoolGetDatum(may_see_stored_rows(PG_GETARG_OID(0))); }

}  // namespace pg_trickle::immediate
