// Tables' files, as a whole. Nothing here fires a trigger or reaches a subscriber.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

// Marks a table as the next contents of `table`, as the server does for a rewrite. Logical decoding then
// passes over it.
void mark_as_successor(Oid successor, Oid table);
// The table of which it is the successor; any other is itself.
Oid final_table(Oid table);
// For messages, since no user knows of a successor.
std::string final_name(Oid table);

// The latest rows, into a table with the same columns and no indexes. `options` are those of an insert.
void copy_rows(Oid from, Oid to, int options = 0);
// Rewrites the table, unless every snapshot sees the same rows in it already. Needs an exclusive lock.
void show_rows_to_all_snapshots(Oid table);
// Leaves the indexes as they are, and useless: take_storage() must follow.
void discard_rows(Oid table);
// Gives `table` the rows and statistics of its successor, and gives the first index of each pair the
// contents of the second. Drops the successor. Both must be locked exclusively.
void take_storage(Oid table, Oid successor, const std::map<Oid, Oid>& indexes);

}  // namespace pg_trickle::pg
