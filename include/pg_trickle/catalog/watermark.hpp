// The time as of which a stream table's rows are frozen.
//
// It can move at every refresh, so it lives in a ledger, which no dump carries. The definition has a copy
// that may lag. After a restore, the rows between the two count as frozen during a gap. That could bring back
// a row that a user has deleted, so the copy catches up before any such write.
#pragma once

#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::catalog {

// Nothing until a refresh has frozen rows.
std::optional<TimestampTz> find_watermark(const Definition& definition);
// The one that goes with the rows that `snapshot` sees.
std::optional<TimestampTz> find_watermark_on(const Definition& definition, Snapshot snapshot);

// These need the table's Refresh lock.
void advance_watermark(Oid table, TimestampTz time);
void copy_watermark_to_definition(Oid table);
void forget_watermark(Oid table);  // and any doubt
// Widens the definition's doubted period to take this one in.
void note_doubt(Oid table, TimestampTz from, TimestampTz to);
void forget_doubt(Oid table);

}  // namespace pg_trickle::catalog
