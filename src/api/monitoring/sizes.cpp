#include "pg_trickle/api/monitoring/sizes.hpp"

#include <cmath>

#include "pg_trickle/delta/printer.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/spi.hpp"

extern "C" {
#include <access/heaptoast.h>
#include <access/toast_internals.h>
}

namespace pg_trickle::api {
namespace {

// A row's line pointer, and its header; an index entry with a short key, on pages that are partly full.
constexpr double kLinePointer = sizeof(ItemIdData);
constexpr double kRowHeader = MAXALIGN(SizeofHeapTupleHeader);
constexpr double kIndexEntry = 28;

constexpr int kSampleRows = 1000;
constexpr double kSampleBytes = 8 << 20;
constexpr int64 kMostRowsCounted = 10'000'000;
// For all of one query's stages, in the planner's units. It comes to some seconds.
constexpr double kSamplingBudget = 1e6;

double in_whole_pages(double bytes) { return std::ceil(bytes / BLCKSZ) * BLCKSZ; }

// With its values in line, and compressed if the row is large enough for the server to try that.
double stored_bytes(HeapTuple row, TupleDesc columns) {
  double plain = row->t_len;
  double saved = 0;
  for (int i = 0; i < columns->natts; ++i) {
    bool null = false;
    const Datum value = PG(heap_getattr(row, i + 1, columns, &null));
    if (null || TupleDescAttr(columns, i)->attlen != -1) continue;
    const char* bytes = DatumGetPointer(value);
    if (VARATT_IS_EXTERNAL(bytes)) {
      plain += static_cast<double>(PG(toast_datum_size(value)));
    } else if (VARATT_IS_4B_U(bytes)) {
      const char* compressed = DatumGetPointer(PG(toast_compress_datum(value, InvalidCompressionMethod)));
      if (compressed != nullptr) saved += VARSIZE(bytes) - VARSIZE(compressed);
    }
  }
  const double threshold = TOAST_TUPLE_THRESHOLD;
  return plain > threshold ? plain - saved : plain;
}

// The planner knows nothing of a computed value's width, and little of how many rows pass a join or a HAVING.
// So those are measured where that is cheap and harmless.
class SizeEstimator {
 public:
  // `with` defines the stage's table.
  int64 bytes_of(const delta::Stage& stage, const std::string& with) {
    const std::string whole = fmt::format("{} TABLE {}", with, stage.table);
    const Planned planned = plan(whole);
    double rows = planned.rows;
    double width = kRowHeader + planned.width;
    double sampled = 0;
    double bytes = 0;
    const bool is_counted =
        try_running(fmt::format("{} LIMIT {}", whole, kSampleRows), [&](HeapTuple row, TupleDesc columns) {
          bytes += stored_bytes(row, columns);
          return ++sampled < kSampleRows && bytes < kSampleBytes;
        });
    if (sampled > 0) width = bytes / sampled;
    rows = is_counted ? sampled : std::max(rows, sampled);
    // Counting computes none of the values.
    if (!is_counted) {
      const std::string count =
          fmt::format("{} SELECT count(*)::float8 FROM (SELECT FROM {} LIMIT {}) counted", with, stage.table,
                      kMostRowsCounted);
      try_running(count, [&](HeapTuple row, TupleDesc columns) {
        bool null = false;
        const double found = DatumGetFloat8(PG(heap_getattr(row, 1, columns, &null)));
        rows = found < kMostRowsCounted ? found : std::max(rows, found);
        // It may be a recursion without an end, which a later stage would read whole.
        if (found >= kMostRowsCounted) budget_ = 0;
        return true;
      });
    }
    const double heap = in_whole_pages(rows * (kLinePointer + width));
    const double indexes =
        static_cast<double>(stage.indexes.size() + 1) * in_whole_pages(BLCKSZ + rows * kIndexEntry);
    // A cross join can be estimated at more than any integer holds.
    constexpr double kMost = 1e18;
    return static_cast<int64>(std::min(heap + indexes, kMost));
  }

 private:
  struct Planned {
    SPIPlanPtr statement;
    double rows;
    double width;
    double cost;
    bool is_volatile;
  };

  static Planned plan(const std::string& sql) {
    SPIPlanPtr statement = PG(SPI_prepare(sql.c_str(), 0, nullptr));
    CachedPlan* cached = PG(SPI_plan_get_cached_plan(statement));
    const Plan* root = linitial_node(PlannedStmt, cached->stmt_list)->planTree;
    const auto* source = static_cast<CachedPlanSource*>(linitial(SPI_plan_get_plan_sources(statement)));
    const Planned planned{statement, root->plan_rows, static_cast<double>(MAXALIGN(root->plan_width)),
                          root->total_cost,
                          PG(contain_volatile_functions(reinterpret_cast<Node*>(source->query_list)))};
    PG(ReleaseCachedPlan(cached, nullptr));
    return planned;
  }

  // True if `visit` took every row. A query that fails on today's rows can still be explained.
  bool try_running(const std::string& sql, const std::function<bool(HeapTuple, TupleDesc)>& visit) {
    const Planned planned = plan(sql);
    if (planned.is_volatile || planned.cost >= budget_) return false;
    budget_ -= planned.cost;
    bool has_ended = false;
    try {
      pg::in_subtransaction([&] {
        const pg::SpiConnection connection;
        Portal cursor = PG(SPI_cursor_open(nullptr, planned.statement, nullptr, nullptr, true));
        for (bool more = true; more;) {
          PG(SPI_cursor_fetch(cursor, true, 1));
          SPITupleTable* fetched = SPI_tuptable;
          has_ended = fetched->numvals == 0;
          more = !has_ended && visit(fetched->vals[0], fetched->tupdesc);
          SPI_freetuptable(fetched);
        }
        PG(SPI_cursor_close(cursor));
      });
    } catch (const pg::Error& error) {
      if (!pg::is_query_error(error)) throw;
      budget_ = 0;
    }
    return has_ended;
  }

  pg::SpiConnection connection_;
  double budget_ = kSamplingBudget;
};

}  // namespace

std::optional<int64> bytes_on_disk(Oid table) {
  pg::ReadLocks locks;
  if (!locks.try_take_with_indexes(table)) return std::nullopt;
  return DatumGetInt64(PG(DirectFunctionCall1(pg_total_relation_size, ObjectIdGetDatum(table))));
}

// Each stage's query is planned with the earlier stages as WITH queries in place of their tables.
std::vector<int64> estimated_bytes(const refresh::Compiled& compiled) {
  const refresh::AsOwner owner(compiled.definition);
  delta::Plan plan = compiled.plan();
  delta::Strings stages;
  SizeEstimator estimator;
  std::vector<int64> sizes;
  for (delta::Stage& stage : plan.stages) {
    stage.table = fmt::format("stage_{}", stages.size() + 1);
    const std::string columns = stage.columns.empty() ? "" : "(" + delta::joined(stage.column_names) + ")";
    stages.push_back(
        fmt::format("{}{} AS ({})", stage.table, columns,
                    delta::select(plan, stage.rule.whole(plan, stage), delta::names(stage.columns))));
    sizes.push_back(estimator.bytes_of(stage, "WITH " + delta::joined(stages)));
  }
  return sizes;
}

}  // namespace pg_trickle::api
