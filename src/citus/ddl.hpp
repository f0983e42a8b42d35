// Follows users' DDL, or refuses what would leave a stream table wrong.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::citus {

bool is_of_interest(const Node* statement);
// `run` has the server execute the statement that it is given.
void around_ddl(Node* statement, const std::function<void(Node*)>& run);

}  // namespace pg_trickle::citus
