#include "pg_trickle/api/monitoring/sizes.hpp"

#include <cmath>

#include "pg_trickle/delta/printer.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/time_limit.hpp"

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
// For each statement. After one has taken longer, no more of its kind are tried.
constexpr int kTimeLimitMs = 3000;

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
    const pg::Estimate planned = pg::estimate(whole);
    may_sample_ = may_sample_ && !planned.is_volatile;
    double rows = planned.rows;
    double width = kRowHeader + static_cast<double>(MAXALIGN(planned.width));
    double sampled = 0;
    double bytes = 0;
    const auto sample = [&](HeapTuple row, TupleDesc columns) {
      bytes += stored_bytes(row, columns);
      return ++sampled < kSampleRows && bytes < kSampleBytes;
    };
    may_sample_ = may_sample_ && try_running(fmt::format("{} LIMIT {}", whole, kSampleRows), sample);
    if (sampled > 0) width = bytes / sampled;
    double counted = sampled;
    const auto count = [&](HeapTuple row, TupleDesc columns) {
      bool null = false;
      counted = DatumGetFloat8(PG(heap_getattr(row, 1, columns, &null)));
      return true;
    };
    const bool has_more = sampled >= kSampleRows || bytes >= kSampleBytes;
    // Counting computes none of the values.
    if (may_sample_ && has_more && may_count_)
      may_count_ = try_running(fmt::format("{} SELECT count(*)::float8 FROM {}", with, stage.table), count);
    rows = may_sample_ && (may_count_ || !has_more) ? counted : std::max(rows, sampled);
    const double heap = in_whole_pages(rows * (kLinePointer + width));
    const double indexes = static_cast<double>(stage.indexes.size() + stage.optional_indexes.size() + 1) *
                           in_whole_pages(BLCKSZ + rows * kIndexEntry);
    // A cross join can be estimated at more than any integer holds.
    constexpr double kMost = 1e18;
    return static_cast<int64>(std::min(heap + indexes, kMost));
  }

 private:
  // Until `visit` returns false. A query that is slow, or fails on today's rows, can still be explained.
  static bool try_running(const std::string& sql, const std::function<bool(HeapTuple, TupleDesc)>& visit) {
    try {
      pg::in_subtransaction([&] {
        const pg::SpiConnection connection;
        const pg::TimeLimit limit(kTimeLimitMs);
        Portal cursor = PG(SPI_cursor_open_with_args(nullptr, sql.c_str(), 0, nullptr, nullptr, nullptr, true,
                                                     CURSOR_OPT_NO_SCROLL));
        for (bool more = true; more;) {
          PG(SPI_cursor_fetch(cursor, true, 1));
          SPITupleTable* fetched = SPI_tuptable;
          more = fetched->numvals > 0 && visit(fetched->vals[0], fetched->tupdesc);
          SPI_freetuptable(fetched);
        }
        PG(SPI_cursor_close(cursor));
      });
    } catch (const pg::Error& error) {
      if (!pg::is_query_error(error) && !pg::TimeLimit::has_caused(error)) throw;
      return false;
    }
    return true;
  }

  bool may_sample_ = true;
  bool may_count_ = true;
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
