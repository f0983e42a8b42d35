// The utility statements that need something of us before or after they run.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// `run` has the server execute the statement that it is given. Both raise errors the server's way, so nothing
// may have a destructor.
void around_utility(Node* statement, QueryCompletion* completion, void (*run)(Node*, void*), void* argument);

}  // namespace pg_trickle::api
