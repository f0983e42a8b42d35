// What the monitoring functions say about the reads of IMMEDIATE tables.
#include "pg_trickle/api/monitoring/monitoring.hpp"

#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/scheduler/read_counts.hpp"

namespace pg_trickle::api {
namespace {

std::string_view cure_for_reads(const catalog::Reason& reason) {
  using catalog::Reason;
  if (reason.cause == Reason::FalseImmutable) return "mend the function";
  if (reason.is_gap()) return "refresh or resume it";
  switch (reason.cause) {
    case Reason::Serializable:
      return "read at a lower isolation level, where that is safe";
    case Reason::InParallel:
      return "mark the function that reads it PARALLEL UNSAFE";
    case Reason::BeingWritten:
      return "read it in a later statement";
    case Reason::NoRule:
    case Reason::RowSecurity:
      return "see pgtrickle.explain_st()";
    case Reason::DeltaFailed:
    case Reason::BreaksNotNull:
      return "refresh it, and mend the row that the error names, if there is one";
    case Reason::StageLocked:
    case Reason::PartitionLocked:
      return "end the transaction that holds the lock";
    case Reason::AlteredSinceSnapshot:
    case Reason::Recycled:
      return "keep REPEATABLE READ transactions shorter";
    case Reason::UnloggedOnStandby:
    case Reason::InterruptedOnStandby:
      return "read it on the primary";
    default:
      return "refresh it more often";
  }
}

}  // namespace

std::string why_reads_run_query(const catalog::Definition& definition) {
  constexpr int kTooMany = 10;
  constexpr int kRememberedMs = 10 * 60 * 1000;
  const scheduler::ReadCounts reads = scheduler::read_counts(definition.table);
  if (definition.mode != catalog::Mode::Immediate || reads.latest_by_query < kTooMany ||
      TimestampDifferenceExceeds(reads.query_run_at, GetCurrentTimestamp(), kRememberedMs))
    return "";
  return fmt::format("{} of its last {} reads, most recently because {}; {}", reads.latest_by_query,
                     std::min<int64>(scheduler::ReadCounts::kLatest, reads.folded + reads.by_query),
                     catalog::why_query_runs(reads.why), cure_for_reads(reads.why.back()));
}

PG_TRICKLE_FUNCTION(stream_table_reads) {
  const pg::ResultSet rows(fcinfo);
  for (const catalog::Definition& definition : catalog::all_definitions()) {
    if (!may_see_status(definition.table)) continue;
    const scheduler::ReadCounts reads = scheduler::read_counts(definition.table);
    rows.add({ObjectIdGetDatum(definition.table), Int64GetDatum(reads.folded), Int64GetDatum(reads.by_query),
              Int64GetDatum(reads.rewrites)});
  }
  citus::add_rows(fcinfo, citus::Listing::Reads);
  return 0;
}

}  // namespace pg_trickle::api
