// Appending to a source's own buffer, whichever of its segments is active, and up to its ceiling.
#pragma once

#include "pg_trickle/capture/entry.hpp"
#include "pg_trickle/capture/target.hpp"
#include "pg_trickle/catalog/reason.hpp"

namespace pg_trickle::capture {

// A procedure's statement can be older than its transaction.
inline TimestampTz time_in_transaction() {
  return std::max(GetCurrentStatementStartTimestamp(), GetCurrentTransactionStartTimestamp());
}

// These six raise errors the server's way.

// For what the current command has done.
Entry new_entry(SourceId source, int32 changes, std::string_view record);
// For adding `bytes`. Locked until the transaction ends; the caller closes it. Null for a segment that is
// gone, which is a gap that every reader finds for itself, and where it has had to stop the capture.
Relation open_segment(Target& target, int64 bytes);
// False if there was no room for them, so that readers will find a gap instead.
bool append_entries(Target& target, std::span<const Entry> entries);
void append_gap(Target& target, catalog::Gap::Cause cause);
// Keeps a copy of the entry in memory, to be appended at commit. False if the caller must append it now.
bool hold(Target& target, const Entry& entry);
// Those that are held: oldest first, and valid until this transaction's next write.
std::span<const Entry> unflushed_entries();

// Makes every reader of the source rebuild once this transaction is visible to it.
void mark_gap(SourceId source, catalog::Gap::Cause cause);
// Call when this transaction has read buffers: a gap that it marked before then may have been consumed.
void note_buffers_read();

}  // namespace pg_trickle::capture
