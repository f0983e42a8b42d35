// Tables that were stream tables where they were dumped, and have come back without their definitions.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::api {

// pg_dump leaves such a table its write guard. A schema tool knows nothing of triggers, and leaves its row
// index.
bool awaits_definition(Oid table);
// That, or one that has outlived its query for the sake of its frozen rows.
bool can_be_adopted(Oid table);
std::set<Oid> tables_awaiting_definition();

}  // namespace pg_trickle::api
