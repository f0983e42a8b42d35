// Finds the stream tables that are worth trying on a statement. Every statement of the application comes
// here, and nearly all match none, so they must leave after a glance.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::matching {

// Whether it reads a source of a table that may answer a query of its kind. It raises errors the server's
// way.
bool reads_source(Query* statement);
// Those that matched a statement of this shape when the session first saw one, or might with other constants.
std::vector<Oid> tables_worth_trying(Query* statement);

}  // namespace pg_trickle::matching
