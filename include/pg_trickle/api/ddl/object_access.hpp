// Checks and follows users' DDL object by object, as the server performs it.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// Raises errors the server's way.
void on_object_access(ObjectAccessType access, Oid catalog, Oid object, int column, void* argument);
// The stream tables whose query has been dropped since the last call.
std::set<Oid> take_orphans();

}  // namespace pg_trickle::api
