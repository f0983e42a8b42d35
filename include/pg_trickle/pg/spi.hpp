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
// Runs DDL that the user asked for, as `role`. Their event triggers see it, under their search path.
void execute_for_user(Oid role, const std::string& sql);
// Runs DDL of our own, as `role`. Users' event triggers do not fire, since they may need their search path,
// and must not get it with that role's privileges.
void execute_internal(Oid role, const std::string& sql);
// The same, for one statement that has been parsed.
void execute_internal(Oid role, const std::string& sql, Node* parsed);
// What other extensions need to be told during such DDL, as names and values.
std::vector<std::pair<const char*, const char*>>& internal_ddl_settings();
// Runs a query on the active snapshot.
TextRows select(const std::string& sql);
// Runs a query on a new snapshot, whatever the isolation level.
TextRows select_latest(const std::string& sql);

struct Estimate {
  double rows;
  int width;
  bool is_volatile;
};
// What the planner expects of a query.
Estimate estimate(const std::string& sql);

}  // namespace pg_trickle::pg
