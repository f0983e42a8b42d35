// What the refresh history says about a table.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// When the newest refresh that completed ended; 0 if the history has none.
TimestampTz last_refresh_at(Oid table);

// Of the newest one that had work, as the current user may see it.
std::string last_refresh_reason(Oid table);

}  // namespace pg_trickle::api
