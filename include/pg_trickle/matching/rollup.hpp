// Computes an aggregate of source rows from the groups into which a stream table has put them.
#pragma once

#include "pg_trickle/matching/columns.hpp"

namespace pg_trickle::matching {

// The same value, of the same type and scale, as an expression of aggregates over the table's rows.
Node* rolled_up(Aggref* call, const Pairing& pairing, Columns& columns);

// For a level without groups that reads at most one row: `value` if there is one, and otherwise what
// `original` gives for no rows.
Node* unless_empty(Node* value, Node* original, Columns& columns);

}  // namespace pg_trickle::matching
