// A progressive refresh commits its changes here with the new frontier, and then applies each batch in a
// transaction that also removes it: exactly once, whatever crashes.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"
#include "pg_trickle/refresh/delta_sink.hpp"

namespace pg_trickle::refresh {

std::unique_ptr<DeltaSink> queue_for(Oid table, delta::Layout layout);
// Applies and removes the oldest batch. When that was the last, or did not fit the table, updates `state`.
void apply_next_batch(Compiled& compiled, State& state);
void discard_queue(State& state);

}  // namespace pg_trickle::refresh
