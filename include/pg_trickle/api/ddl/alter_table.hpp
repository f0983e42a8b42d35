// What a user's ALTER TABLE needs of us before it runs.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// Has `run` execute the statement, or one to the same effect, and carries stream tables across it.
void alter_table(AlterTableStmt* statement, const std::function<void(Node*)>& run);

}  // namespace pg_trickle::api
