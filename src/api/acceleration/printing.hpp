// The server prints only queries that its parser could have made.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::api {

// For one whose views have been expanded and merged into it, and whose subqueries have gained columns. It
// changes `query`, and gives its columns distinct names.
std::string sql_of_merged(Query* query);

}  // namespace pg_trickle::api
