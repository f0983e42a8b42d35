#include "pg_trickle/api/monitoring/sizes.hpp"

#include <cmath>

#include "pg_trickle/delta/printer.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::api {
namespace {

// A row's header and line pointer; and an index entry with a short key, on pages that are partly full.
constexpr double kRowOverhead = 28;
constexpr double kIndexEntry = 28;

double in_whole_pages(double bytes) { return std::ceil(bytes / BLCKSZ) * BLCKSZ; }

int64 bytes_for(const delta::Stage& stage, const std::string& rows_sql) {
  const pg::SpiConnection connection;
  SPIPlanPtr statement = PG(SPI_prepare(rows_sql.c_str(), 0, nullptr));
  CachedPlan* planned = PG(SPI_plan_get_cached_plan(statement));
  const Plan* root = linitial_node(PlannedStmt, planned->stmt_list)->planTree;
  const double rows = root->plan_rows;
  const double heap = in_whole_pages(rows * (kRowOverhead + static_cast<double>(MAXALIGN(root->plan_width))));
  PG(ReleaseCachedPlan(planned, nullptr));
  const double indexes =
      static_cast<double>(stage.indexes.size() + 1) * in_whole_pages(BLCKSZ + rows * kIndexEntry);
  // A cross join can be estimated at more than any integer holds.
  constexpr double kMost = 1e18;
  return static_cast<int64>(std::min(heap + indexes, kMost));
}

}  // namespace

std::optional<int64> bytes_on_disk(Oid table) {
  std::vector<Oid> locked;
  const auto try_lock = [&](Oid relid) {
    if (!PG(ConditionalLockRelationOid(relid, AccessShareLock))) return false;
    locked.push_back(relid);
    return pg::relation_owner(relid) != InvalidOid;
  };
  std::optional<int64> bytes;
  if (try_lock(table)) {
    const std::vector<Oid> indexes = pg::indexes_of(table);
    // Listing them took the lock once more.
    locked.push_back(table);
    if (std::ranges::all_of(indexes, try_lock))
      bytes = DatumGetInt64(PG(DirectFunctionCall1(pg_total_relation_size, ObjectIdGetDatum(table))));
  }
  for (const Oid relid : locked) PG(UnlockRelationOid(relid, AccessShareLock));
  return bytes;
}

// Each stage's query is planned with the earlier stages as WITH queries in place of their tables.
std::vector<int64> estimated_bytes(const refresh::Compiled& compiled) {
  const refresh::AsOwner owner(compiled.definition);
  delta::Plan plan = compiled.plan();
  delta::Strings stages;
  std::vector<int64> sizes;
  for (delta::Stage& stage : plan.stages) {
    stage.table = fmt::format("stage_{}", stages.size() + 1);
    const std::string columns = stage.columns.empty() ? "" : "(" + delta::joined(stage.column_names) + ")";
    stages.push_back(
        fmt::format("{}{} AS ({})", stage.table, columns,
                    delta::select(plan, stage.rule.whole(plan, stage), delta::names(stage.columns))));
    sizes.push_back(bytes_for(stage, fmt::format("WITH {} TABLE {}", delta::joined(stages), stage.table)));
  }
  return sizes;
}

}  // namespace pg_trickle::api
