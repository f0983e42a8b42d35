// How the reads of each IMMEDIATE table were answered since the server started. The counts are in shared
// memory, so that read-only transactions and standbys can raise them.
#pragma once

#include "pg_trickle/catalog/reason.hpp"

namespace pg_trickle::scheduler {

// `why` is empty for a read of the stored rows and what is pending, if anything is. For one that runs the
// query it has the table's own reason, and then that of each table upstream that it names.
void count_read(Oid table, std::span<const catalog::Reason> why);
// A statement that does not name the table was answered from it.
void count_rewrite(Oid table);

struct ReadCounts {
  static constexpr int kLatest = 50;

  int64 folded = 0;
  int64 by_query = 0;
  int64 rewrites = 0;
  int latest_by_query = 0;  // among the kLatest reads
  // Of the last read that ran the query: when, and the first and last of its reasons.
  TimestampTz query_run_at = 0;
  std::vector<catalog::Reason> why{};
};
ReadCounts read_counts(Oid table);

// Call in the transaction that found out which tables exist.
void forget_read_counts(Oid database, const std::function<bool(Oid)>& exists);

}  // namespace pg_trickle::scheduler
