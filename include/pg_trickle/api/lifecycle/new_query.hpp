// Giving a stream table another query while it is in use.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::api {

// Call first, before the Refresh lock. It leaves the table to its readers, and makes others' refreshes wait
// where they are not in the way of the lock that comes last.
void lock_for_new_query(Oid table);
// Stores `wanted` with that query, and with `fill` rebuilds the table. Throws unless `frozen_rows` stay so.
void replace_query(const catalog::Definition& old, catalog::Definition& wanted, Query* query, bool fill,
                   int64 frozen_rows);

}  // namespace pg_trickle::api
