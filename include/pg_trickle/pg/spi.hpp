// Housekeeping SQL, whose few rows come back as text.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

class SpiConnection : Scope {
 public:
  SpiConnection() { PG(SPI_connect()); }
  ~SpiConnection() {
    if (!unwinding()) SPI_finish();
  }
};

// A NULL reads as the empty string.
using TextRows = std::vector<std::vector<std::string>>;

// Runs statements that may write.
void execute(const std::string& sql);
// Runs a query on the active snapshot.
TextRows select(const std::string& sql);
// Runs a query on a new snapshot, whatever the isolation level.
TextRows select_latest(const std::string& sql);

}  // namespace pg_trickle::pg
