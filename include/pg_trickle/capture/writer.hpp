// Where the application's writes enter capture.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::capture {

void watch_writes();

// Put these around the server's execution of a COPY FROM, so that its rows are recorded as they are inserted.
// They raise errors the server's way, and an error in between needs no cleaning up.
struct Batch;
Batch* begin_copy();
void end_copy(Batch* batch);

}  // namespace pg_trickle::capture
