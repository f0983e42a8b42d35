// What the refresh history says about a table.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// When the newest refresh that completed ended; 0 if the history has none.
TimestampTz last_refresh_at(Oid table);

struct Recomputing {
  bool rebuilds;
  std::string reason;  // as the current user may see it
};
// The newest refresh, if it and the two before it that had work all did without deltas. A first fill does not
// count.
std::optional<Recomputing> keeps_recomputing(Oid table);

}  // namespace pg_trickle::api
