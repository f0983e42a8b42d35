// A writer that cannot record a change, because the store is locked or short of space, neither waits nor
// fails: it stops the capture. The note of that must go where no command on the store can block it, and
// commit with the writer, so it is a row of pg_description: a comment on a column of the store's schema,
// which has none.
//
// A capture with such a note counts as not started. Starting it again removes the notes that have committed,
// and awaits the writers that are open by then. So a writer that finds a note need not add its own, and one
// that comes too late to be removed stops the capture again.
#pragma once

#include "pg_trickle/capture/registry.hpp"
#include "pg_trickle/catalog/reason.hpp"

namespace pg_trickle::capture {

void stop(SourceId source, catalog::Gap::Cause cause);
std::optional<catalog::Gap::Cause> find_stop(SourceId source);
// Needs the source's Capture lock.
void clear_stops(SourceId source);

// Repeats `attempt`, which fails where it would have to wait for a lock, for a moment. Then it stops the
// capture, and returns false.
bool try_or_stop(SourceId source, const std::function<bool()>& attempt);

// Whether buffers may still grow in the tablespace, which must keep pg_trickle.min_free_space_mb.
bool has_free_space(Oid tablespace);
// The same for a writer that is about to add `bytes`. It asks the system only now and then, and raises errors
// the server's way.
bool claim_space(Oid tablespace, int64 bytes);

}  // namespace pg_trickle::capture
