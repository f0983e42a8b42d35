#include "pg_trickle/refresh/planning.hpp"

#include <cmath>

#include "pg_trickle/analyze/rewrite.hpp"
#include "pg_trickle/delta/join_order.hpp"
#include "pg_trickle/delta/new_parents.hpp"
#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::refresh {
namespace {

bool is_planning_ours() { return InContext::find(&Context::planning) != nullptr; }

// The table that the statement names. UNION ALL makes children too, of what is no table.
Oid top_table(const PlannerInfo* query, Index child) {
  Oid table = InvalidOid;
  for (const AppendRelInfo* link = query->append_rel_array[child];
       link != nullptr && link->parent_reloid != InvalidOid;
       link = query->append_rel_array[link->parent_relid])
    table = link->parent_reloid;
  return table;
}

bool is_unlisted(Oid scanned, Oid partition) {
  const PartitionLists* lists = InContext::find(&Context::partitions);
  return lists != nullptr && lists->contains(scanned) && !lists->at(scanned)->contains(partition);
}

// The server would test "tableoid = parameter" on each row of a partition. This has it tested once for the
// scan.
void gate_by_partition(PlannerInfo* query, const RelOptInfo& rows, Oid partition) {
  for (int i = 0; i < list_length(rows.baserestrictinfo); ++i) {
    auto* restriction = list_nth_node(RestrictInfo, rows.baserestrictinfo, i);
    if (!is_opclause(restriction->clause) || list_length(castNode(OpExpr, restriction->clause)->args) != 2)
      continue;
    List* sides = castNode(OpExpr, restriction->clause)->args;
    if (castNode(OpExpr, restriction->clause)->opfuncid != F_OIDEQ || !IsA(linitial(sides), Var) ||
        linitial_node(Var, sides)->varattno != TableOidAttributeNumber || !IsA(lsecond(sides), Param))
      continue;
    linitial(sides) =
        makeConst(OIDOID, -1, InvalidOid, sizeof(Oid), ObjectIdGetDatum(partition), false, true);
    restriction->pseudoconstant = query->hasPseudoConstantQuals = true;
  }
}

}  // namespace

OwnStatement::OwnStatement(const PlannerHints& hints)
    : context_({.planning = Context::Planning{hints.named_rows}}) {
  constexpr double kCachedPageCost = 0.2;
  if (hints.is_delta) seq_page_cost = random_page_cost = kCachedPageCost;
  if (hints.probes) enable_seqscan = enable_bitmapscan = false;
  if (hints.keeps_join_order) join_collapse_limit = from_collapse_limit = delta::kTablesReordered;
}

OwnStatement::~OwnStatement() {
  seq_page_cost = seq_cost_;
  random_page_cost = random_cost_;
  enable_seqscan = seqscan_;
  enable_bitmapscan = bitmapscan_;
  join_collapse_limit = join_limit_;
  from_collapse_limit = from_limit_;
}

[[gnu::hot]] Query* prepare_for_planning(Query* query) {
  const Context::Planning* ours = InContext::find(&Context::planning);
  if (ours == nullptr || std::exchange(ours->has_begun, true)) return query;
  return pg::entry([&] { return analyze::with_exact_floats(query); });
}

[[gnu::hot]] void adjust_paths(PlannerInfo* query, RelOptInfo* rows, const RangeTblEntry& relation) {
  if (!is_planning_ours()) return;
  // A scan of a parent takes in this session's temporary children, whose rows no other session sees.
  if (rows->reloptkind == RELOPT_OTHER_MEMBER_REL && relation.rtekind == RTE_RELATION &&
      (get_rel_persistence(relation.relid) == RELPERSISTENCE_TEMP ||
       is_unlisted(top_table(query, rows->relid), relation.relid))) {
    mark_dummy_rel(rows);
  }
  if (rows->reloptkind == RELOPT_OTHER_MEMBER_REL && relation.relkind == RELKIND_RELATION)
    gate_by_partition(query, *rows, relation.relid);
  // The planner guesses that a condition leaves one row of a delta, and then repeats a join for each that it
  // has.
  constexpr double kLeastShareKept = 0.1;
  const bool is_delta = relation.rtekind == RTE_NAMEDTUPLESTORE ||
                        (relation.rtekind == RTE_CTE &&
                         std::string_view(relation.ctename).starts_with(delta::kNettedParentsPrefix));
  if (is_delta && !IS_DUMMY_REL(rows)) expect_at_least(rows, std::ceil(rows->tuples * kLeastShareKept));
}

}  // namespace pg_trickle::refresh
