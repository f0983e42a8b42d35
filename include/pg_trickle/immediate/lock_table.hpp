// LOCK TABLE goes on from an IMMEDIATE table to its sources, as it does from a view.
//
// Views are done here too. The server believes what a view's stored query says of the relations under it, and
// would crash on one that has since been converted to a table.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::immediate {

// `run` has the server execute a statement.
void lock_tables(LockStmt* statement, const std::function<void(LockStmt*)>& run);

}  // namespace pg_trickle::immediate
