// Watches users' functions while we run them for a role, under a Confinement (scope.hpp). Nothing that they
// raise, open or lock stays with the session, and each must pass function_safety.hpp as it is entered.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

bool is_confined();
// Those that have been entered under the innermost Confinement and have not returned, outermost first.
std::span<const Oid> running_functions();

// For the server's hooks. The first raises errors the server's way.
void before_function_lookup(Oid function);
// Whether the calls through this lookup must be reported to the next two.
bool must_watch(Oid function);
void enter_function(Oid function);
void leave_function(bool failed);

}  // namespace pg_trickle::pg
