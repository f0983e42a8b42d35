// What a refresh locks and repairs before it takes its snapshot.
//
// A table that is truncated or rewritten after a snapshot was taken looks empty to it, so whatever a refresh
// will scan is locked before its snapshot. But most deltas over a partitioned source scan none of it, and
// must not pay for each of its partitions. Then only the partitioned tables are locked, which keeps every
// partition from being dropped or detached, and the server locks the rest if they are read after all.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::refresh {

// Needs the table's Refresh lock. Returns the sources that may change unseen after the snapshot.
std::set<capture::SourceId> prepare_refresh(Compiled& compiled, State& state);

bool holds_all_partitions(const Compiled& compiled);
// Whether its lists of partitions are still the catalog's.
bool has_current_partitions(const Compiled& compiled);
// Whether that of one source differs from the list that the last refresh went by.
bool has_other_partitions(const Compiled& compiled, capture::SourceId source);
// After the stages have run. Throws if a partition that they locked late had been emptied by then.
void check_partitions_read(const Compiled& compiled);

}  // namespace pg_trickle::refresh
