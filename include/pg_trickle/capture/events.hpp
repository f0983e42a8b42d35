// What happens to a whole table of a source. An event waits in the buffer, and commits with its writer.
#pragma once

#include "pg_trickle/capture/entry.hpp"
#include "pg_trickle/capture/target.hpp"

namespace pg_trickle::capture {

struct TableEvent {
  enum Kind : int32 {
    Replaced,  // a partition was attached or truncated, so that its records do not tell all that changed
    Moved,     // VACUUM FULL or CLUSTER has put the same rows in another file
    Filled,    // as Replaced, for one that was attached with rows in it
    Left,      // a partition was dropped or detached
  } kind;
  Oid table;
  Oid from_file = InvalidOid;
  Oid to_file = InvalidOid;
};

// Raises errors the server's way.
void append_truncation(Target& target);
void mark_event(SourceId source, const TableEvent& event);
TableEvent event_in(const Entry& entry);

// Those that the active snapshot sees and `after` does not.
std::vector<TableEvent> pending_events(const Capture& capture, const Frontier& after);
// Whether moves alone lead from one of the table's files to the other.
bool only_moved(const std::vector<TableEvent>& events, Oid table, Oid from_file, Oid to_file);

}  // namespace pg_trickle::capture
