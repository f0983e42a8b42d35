// Work put off until just before commit, because its locks would otherwise be held for as long as a fill
// takes.
#pragma once

#include "pg_trickle/state/state.hpp"

namespace pg_trickle::maintenance {

// Starts capturing what the table needs. With `close_gap`, also clears the gap in `state` if the `uncaptured`
// sources are then still as the active snapshot sees them.
void start_captures_at_commit(const state::State& state, const std::set<capture::SourceId>& uncaptured,
                              bool close_gap);
// For a table that has been given the state of another.
void redirect_captures_at_commit(Oid from, Oid to);
// Starts or repairs the capture of whatever the source's readers need.
void start_capture_at_commit(capture::SourceId source);
void do_at_commit(std::function<void()> task);
// Locks are held during that wait, which can be endless. So then none may be one that writers need.
bool commit_waits_for_standby();
// Runs narrow_captures().
void narrow_at_commit();

// Starts and validates the capture now, if this transaction keeps out every writer that might miss it
// anyway, as it does in a table that it has created. False if it does not.
bool start_under_own_locks(capture::SourceId source, const capture::Columns& columns);
// None of that is done for a transaction that is prepared, unless this says that it will be committed at
// once.
void expect_commit_after_prepare();

}  // namespace pg_trickle::maintenance
