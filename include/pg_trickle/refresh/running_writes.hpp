// This session's statements that are halfway through writing a table. Their rows are visible before they
// have all been captured, so deltas cannot account for them.
#pragma once

#include "pg_trickle/capture/registry.hpp"
#include "pg_trickle/catalog/reason.hpp"

namespace pg_trickle::refresh {

// A table through which one writes the source, or InvalidOid. `unstarted` is a statement that has written
// nothing yet, or null.
Oid find_running_write(capture::SourceId source, const EState* unstarted = nullptr);
void refuse_while_writing(Oid table);
// For a refresh, which may run in a trigger of such a statement, but leaves a gap. Throws anywhere else.
std::optional<catalog::Gap> tolerate_running_write(capture::SourceId source);

// Relations that are held open only so that the session's own DDL is refused. Any other use of a table may be
// a statement that is writing it.
struct IdleUses;
// The relations must be locked. They stay open as long as the current resource owner, at most. These two
// raise errors the server's way.
IdleUses* open_idly(const List* relations);
void close_idle_uses(IdleUses* uses);

}  // namespace pg_trickle::refresh
