// How many rows and keys the planner expects of changes.
#include "pg_trickle/delta/builder.hpp"
#include "pg_trickle/refresh/planning.hpp"

extern "C" {
#include <catalog/pg_statistic.h>
}

namespace pg_trickle::refresh {
namespace {

// The planner's least estimate is one row, for which it would gladly scan a table for each.
constexpr double kFewestJoinedRows = 3;

HeapTuple statistics_of(double distinct) {
  std::array<Datum, Natts_pg_statistic> values{};
  std::array<bool, Natts_pg_statistic> nulls{};
  std::fill(nulls.begin() + Anum_pg_statistic_stanumbers1 - 1, nulls.end(), true);
  values[Anum_pg_statistic_stadistinct - 1] = Float4GetDatum(static_cast<float4>(distinct));
  const pg::OpenRelation catalog(StatisticRelationId, AccessShareLock);
  return PG(heap_form_tuple(catalog->rd_att, values.data(), nulls.data()));
}

// The first table of a chain of joins that is looked up by far fewer keys than there are rows.
const MemoizePath* repeated_lookup(const Path* path) {
  while (IsA(path, NestPath) || IsA(path, HashPath)) {
    const auto* join = reinterpret_cast<const JoinPath*>(path);
    const auto* lookup = reinterpret_cast<const MemoizePath*>(join->innerjoinpath);
    if (IsA(lookup, MemoizePath) && 2 * lookup->est_entries * lookup->path.rows <= path->rows) return lookup;
    path = join->outerjoinpath;
  }
  return nullptr;
}

// Ten lines of one order find the order once, but the planner then expects ten customers: it counts the
// values of a column in its whole table. So the join is planned again, as if that table had only the rows
// found.
void memoize_further_lookups(PlannerInfo* query, RelOptInfo* rows, RelOptInfo* outer, RelOptInfo* inner,
                             JoinType type, const JoinPathExtraData& join) {
  const MemoizePath* lookup =
      inner->reloptkind == RELOPT_BASEREL ? repeated_lookup(outer->cheapest_total_path) : nullptr;
  if (lookup == nullptr) return;
  RelOptInfo* table = lookup->path.parent;
  const double found = std::max(lookup->est_entries * lookup->path.rows, 1.0);
  // That also ends the recursion through the hook.
  if (found >= table->tuples) return;
  const double whole = std::exchange(table->tuples, found);
  add_paths_to_joinrel(query, rows, outer, inner, type, join.sjinfo, join.restrictlist);
  table->tuples = whole;
}

}  // namespace

void expect_at_least(RelOptInfo* rows, double count) {
  rows->rows = std::max(rows->rows, count);
  for (int i = 0; i < list_length(rows->pathlist); ++i) {
    auto* path = static_cast<Path*>(list_nth(rows->pathlist, i));
    if (path->param_info == nullptr) path->rows = rows->rows;
  }
}

// Without statistics the planner expects 200 distinct keys among any number of changed rows, and would probe
// a large table with thousands rather than filter them by a small one first. Nor would it remember what it
// has looked up.
bool give_statistics(const RangeTblEntry& relation, AttrNumber column, VariableStatData& facts) {
  const Context::Planning* ours = InContext::find(&Context::planning);
  if (ours == nullptr) return false;
  if (relation.rtekind == RTE_CTE)
    return facts.isunique = std::string_view(relation.ctename).starts_with(delta::kChangedRowsPrefix);
  pg::RowStore* rows = column > 0 && ours->named_rows ? ours->named_rows(relation.enrname) : nullptr;
  if (rows == nullptr) return false;
  facts.statsTuple = pg::entry([&] { return statistics_of(rows->distinct_values(column - 1)); });
  facts.freefunc = heap_freetuple;
  return true;
}

[[gnu::hot]] void adjust_join(PlannerInfo* query, RelOptInfo* rows, RelOptInfo* outer, RelOptInfo* inner,
                              JoinType type, const JoinPathExtraData& join) {
  const Context::Planning* ours = InContext::find(&Context::planning);
  if (ours == nullptr || IS_DUMMY_REL(rows)) return;
  // The planner may pair the changes of a semi-join with a table that nothing ties them to. It then expects
  // only that table's rows, where there are all of the pairs.
  if (join.sjinfo->jointype == JOIN_SEMI && join.restrictlist == NIL &&
      !bms_is_subset(join.sjinfo->min_lefthand, rows->relids))
    expect_at_least(rows, outer->rows * inner->rows);
  if (!ours->named_rows) return;
  if (type == JOIN_INNER || type == JOIN_LEFT) memoize_further_lookups(query, rows, outer, inner, type, join);
  // Where both sides have as many keys, it expects an anti-join to leave nothing.
  expect_at_least(rows, std::max(type == JOIN_ANTI ? outer->rows / 2 : 0, kFewestJoinedRows));
}

}  // namespace pg_trickle::refresh
