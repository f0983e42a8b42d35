#pragma once

#include "support/session.hpp"

namespace pg_trickle::test {

// The rows and index entries that the statement reads, outside the server's catalogs.
inline std::int64_t rows_read_by(Session& session, const std::string& statement) {
  const std::string so_far =
      "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE oid >= 16384";
  session.run("BEGIN");
  const auto before = session.number(so_far);
  session.run(statement);
  const auto read = session.number(so_far) - before;
  session.run("COMMIT");
  return read;
}

}  // namespace pg_trickle::test
