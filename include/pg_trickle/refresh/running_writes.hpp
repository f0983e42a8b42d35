// This session's statements that are halfway through writing a table. A refresh cannot go by deltas then,
// since its frontier would pass the rest of their rows. A read can, unless a row is visible before it is
// recorded.
#pragma once

#include "pg_trickle/capture/registry.hpp"
#include "pg_trickle/catalog/reason.hpp"

namespace pg_trickle::refresh {

// A table through which one writes the source, or InvalidOid. `unstarted` is a statement that has written
// nothing yet, or null.
Oid find_running_write(capture::SourceId source, const EState* unstarted = nullptr);
// Whether the WHEN condition of a user's trigger can read the source between the writing and the recording of
// a row.
bool has_volatile_trigger_condition(capture::SourceId source);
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
