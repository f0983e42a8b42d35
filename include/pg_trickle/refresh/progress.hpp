// What each process is refreshing just now. It is in shared memory, so it shows before the work commits.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::refresh {

struct ProgressReport {
  enum Phase { Create, Refresh, Rebuild };

  int pid = 0;  // 0 while the process refreshes nothing
  Oid database = InvalidOid;
  Oid table = InvalidOid;
  Oid owner = InvalidOid;
  // Others cannot look up a table that is not committed. Quoting can double each part.
  std::array<char, size_t{4} * NAMEDATALEN + 4> name{};
  Phase phase = Refresh;
  int stage = 0;  // from 1
  int stages = 0;
  int64 rows_done = 0;  // written to that stage
  TimestampTz started_at = 0;
};

// Publishes this process's report for as long as it lives.
class Progress : pg::Scope {
 public:
  Progress(Oid table, ProgressReport::Phase phase, size_t stages);
  ~Progress();

  // `stage` counts from 0.
  static void advance(size_t stage, int64 rows_done);

 private:
  ProgressReport outer_;  // a query's function can refresh another table
};

// Those of this database.
std::vector<ProgressReport> progress_reports();
// Call while preloading.
void reserve_progress_reports();

}  // namespace pg_trickle::refresh
