// What each refresh did. The newest kHistoryLength entries of each stream table are kept.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::catalog {

inline constexpr int64 kHistoryLength = 200;

struct RowCounts {
  int64 inserted = 0;
  int64 updated = 0;
  int64 deleted = 0;
  int64 batches = 0;
};

struct HistoryEntry {
  Oid table = InvalidOid;
  TimestampTz data_timestamp = 0;  // 0 for none
  TimestampTz start_time = 0;
  std::string action;  // DIFFERENTIAL, FULL, REINITIALIZE or NO_DATA
  std::string status;  // COMPLETED, FAILED or SKIPPED
  RowCounts rows;
  std::string error_message;
  std::string reason;
};

// Stamps the entry with the time and adds it to pgtrickle_store.history.
void record_history(const HistoryEntry& entry);
int64 next_serial_number();
void forget_history(Oid table);
void copy_history(Oid from, Oid to);

}  // namespace pg_trickle::catalog
