// An owner's own query has no policies in it, so they are added here as its readers would get them.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::api {

// For a query whose views are expanded.
void add_readers_policies(Query* query);
// If `value`, a part of that query or a copy of one, came from a policy, throws an error that names it.
void blame_policy(Node* value);

}  // namespace pg_trickle::api
