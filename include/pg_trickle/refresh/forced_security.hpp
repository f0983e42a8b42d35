// FORCE ROW LEVEL SECURITY is meant for an application that connects as its tables' owner. It reaches that
// role's stream tables too, and under a policy on the session's tenant it would empty them.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::refresh {

// Throws if it has been forced on a source since the last refresh, or if it hides all of a source from a
// table that is to be derived afresh. A repair accepts both. Works on the active snapshot.
void refuse_forced_security(const Compiled& compiled);

}  // namespace pg_trickle::refresh
