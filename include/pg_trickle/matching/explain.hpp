// What the stream tables that share a source with a statement can do for it. Its views and policies must be
// expanded.
#pragma once

#include "pg_trickle/matching/obstacle.hpp"
#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::matching {

struct Verdict {
  Oid table;
  Obstacle obstacle;
};

// Whether each could answer some part, whatever the cost and the session.
std::vector<Verdict> verdicts(Query* statement);
// Whether each would, if this session ran the statement now. It checks the session's privileges.
std::vector<Verdict> outcomes(Query* statement, const std::string& text);
// A table that could answer the statement with no source left to read; InvalidOid if there is none.
Oid answering_table(Query* statement);

}  // namespace pg_trickle::matching
