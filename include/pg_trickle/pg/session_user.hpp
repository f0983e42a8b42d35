// Before 15.9 and 16.5, only a superuser's connection can change its session user. In any other, the owner's
// code would find the caller there, so it may not ask.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::pg {

// Whether this is such a release.
bool guards_session_user();
bool can_change_session_user();
// Whether we act for a role that could not be made the session user.
bool has_callers_session_user();
void refuse_session_user(Query* statement);

}  // namespace pg_trickle::pg
