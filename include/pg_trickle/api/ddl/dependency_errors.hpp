// The server's refusals to drop or change what a query uses, in terms of stream tables.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// Runs `statement`. If it fails for an object of the store, the error names that object's stream table
// instead.
void naming_stream_tables(const std::function<void()>& statement);

}  // namespace pg_trickle::api
