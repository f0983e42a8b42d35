// A progressive refresh commits its changes here with the new frontier, and then applies each batch in a
// transaction that also removes it: exactly once, whatever crashes.
#pragma once

#include "pg_trickle/refresh/pipeline.hpp"

namespace pg_trickle::refresh {

catalog::RowCounts enqueue(Oid table, Cursor& changes, int columns);
// Applies and removes the oldest batch. When that was the last, or did not fit the table, updates `state`.
void apply_next_batch(Compiled& compiled, State& state);
void discard_queue(State& state);

}  // namespace pg_trickle::refresh
