// Work put off until just before commit, because it locks the application's writers out.
#pragma once

#include "pg_trickle/refresh/state.hpp"

namespace pg_trickle::refresh {

// Attaches capture to `sources`. With `close_gap`, also clears the gap in `state` if they are then still as
// the active snapshot sees them.
void attach_at_commit(const State& state, const Needs& sources, bool close_gap);
// Runs settle_captures().
void settle_at_commit();

}  // namespace pg_trickle::refresh
