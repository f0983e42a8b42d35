// A standby ends the whole session for a recovery conflict that finds it in a sub-transaction. The reader
// never asked for ours, so such a conflict must cost it no more than the statement.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::immediate {

// As pg::in_subtransaction(). On a standby, a signal from the server rolls `body` back and is handled only
// then. The result is false if that happened and the signal raised no error.
bool in_yielding_subtransaction(const std::function<void()>& body);

}  // namespace pg_trickle::immediate
