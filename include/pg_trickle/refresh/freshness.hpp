// How far behind a stream table is. Works on a standby, locks no user's table and keeps no lock.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::refresh {

struct Backlog {
  Oid source = InvalidOid;
  int64 pending_rows = 0;
  int64 buffer_bytes = 0;
  std::vector<std::string> captured_columns{};
  bool ran_out_of_space = false;  // and the table has not been rebuilt since
};

struct Freshness {
  bool populated = false;
  // The contents are right as of then: the present when nothing is pending, 0 when not populated.
  TimestampTz data_timestamp = 0;
  // What is waiting for a refresh, in words; empty when nothing is.
  std::string pending;
  std::vector<Backlog> backlogs;
  std::vector<Oid> late_upstream{};  // the stream tables that it reads and that are behind themselves
  // Which source's capture waits for whom, in words; empty if none does. Each refresh is then a rebuild.
  std::string capture_wait{};
  std::string fault{};  // as in State
  // Totals over the table's life in this cluster.
  int64 differential_refreshes = 0;
  int64 full_refreshes = 0;
  int64 rows_changed = 0;
  double refresh_seconds = 0;
};

Freshness freshness(const catalog::Definition& definition);

}  // namespace pg_trickle::refresh
