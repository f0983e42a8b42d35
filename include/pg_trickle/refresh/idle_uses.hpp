// Relations that are held open only so that the session's own DDL is refused. They are counted, because any
// other use of a table may be a statement that is writing it.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::refresh {

struct IdleUses;

// The relations must be locked. They stay open as long as the current resource owner, at most. These two
// raise errors the server's way.
IdleUses* open_idly(const List* relations);
void close_idle_uses(IdleUses* uses);

int count_idle_uses(Oid relation);

}  // namespace pg_trickle::refresh
