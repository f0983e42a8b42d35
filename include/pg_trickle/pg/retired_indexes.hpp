// Removes an index without locking its table against readers.
//
// DROP INDEX takes an ACCESS EXCLUSIVE lock on the table. A standby replays that lock, so it would stall
// behind a pg_dump that runs there, and then cancel it. These are the steps of DROP INDEX CONCURRENTLY, each
// in a transaction that the caller has anyway. They suit only a table that nobody else is writing.
#pragma once

#include "pg_trickle/pg/error.hpp"

namespace pg_trickle::pg {

// From now on the index is neither read nor written. Needs SHARE UPDATE EXCLUSIVE on the table.
void retire_index(Oid table, Oid index);
// In a later transaction, when no other session still counts them among the table's. Unless it `may_wait`,
// it leaves them if a lock is not free. An index that REINDEX CONCURRENTLY is about to drop looks the same,
// and that command may be waiting for the caller.
void drop_retired_indexes(Oid table, bool (*is_ours)(Oid index), bool may_wait);

}  // namespace pg_trickle::pg
