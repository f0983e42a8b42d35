// What a piece of work costs this process.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

struct Bill {
  double cpu_seconds = 0;
  int64 wal_bytes = 0;
  int64 rows_read = 0;  // by sequential scans, and entries of indexes, as the server's statistics count them

  Bill& operator+=(const Bill& more);
};

// The server counts rows for each relation, and has no total. So a meter notes where the count stands for
// each table and index that a statement is about to scan. It must not outlast its transaction.
class Meter : Scope {
 public:
  Meter();
  ~Meter() { current = outer_; }

  // Of the whole process.
  static double cpu_seconds();
  // Since it was made.
  [[nodiscard]] Bill read() const;
  // For a statement that has been started. Raises errors the server's way.
  static void watch(const QueryDesc& statement) {
    if (current != nullptr) watch_scans(statement.planstate, current);
  }

 private:
  static bool watch_scans(PlanState* node, void* meter);

  static inline Meter* current = nullptr;
  Meter* outer_ = std::exchange(current, this);
  Bill before_;
  std::map<Oid, int64> rows_before_;
};

}  // namespace pg_trickle::pg
