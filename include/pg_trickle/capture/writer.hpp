// Where the application's writes enter capture.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::capture {

// All of these raise errors the server's way, and an error between a beginning and its end needs no cleaning
// up.

// For a statement that writes: after ExecutorStart, and after ExecutorFinish, which runs the writes in WITH
// clauses to their end.
void begin_writes(QueryDesc* query);
void end_writes(QueryDesc* query);

// Put these around the server's execution of a COPY FROM, so that its rows are recorded as they are inserted.

struct Batch;
Batch* begin_copy();
void end_copy(Batch* batch);

}  // namespace pg_trickle::capture
