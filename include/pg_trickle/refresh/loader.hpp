// Fills an empty table in bulk, and indexes it afterwards. It needs an SPI connection.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::refresh {

// Whether the table has never had a row, nobody else can see it, and nothing needs to hear of each row.
bool can_load(Oid table);
// Returns the number of rows, and reports it to `after_batch` on the way. If the stage's SQL fails, the
// transaction stays usable.
int64 load(Compiled& compiled, size_t stage, bool in_parallel, const std::function<void(int64)>& after_batch);

}  // namespace pg_trickle::refresh
