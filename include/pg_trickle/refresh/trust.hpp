// Whether deltas can bring a stream table up to date, and whether they are worth it.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::refresh {

// Below this a delta is always quick, and its time says little about the next one's.
inline constexpr int64 kSmallChange = 1000;

// Any that does not lie in a source's capture. The stages must have been reconciled or located.
std::optional<catalog::Gap> find_gap(const Compiled& compiled, const State& state);
// A foreign key's action leaves its triggers to the statement that set it off, and they may include ours.
bool has_changes_in_flight(Oid table);
// Logical replication fires no statement trigger, so it writes past the guard.
bool is_subscribed(Oid table);
// The tables that a statement can name to write the source. It opens a partition only for its first row
// there.
std::vector<Oid> write_targets(capture::SourceId source);
// A statement's rows become visible before its trigger has captured them. `idle_uses` is how often the table
// is open for statements that are known to have written nothing yet.
bool is_being_written(Oid table, int idle_uses = 0);
// Of the source's rows; 0 for a small change.
double changed_share(capture::SourceId source, int64 changes);

}  // namespace pg_trickle::refresh
