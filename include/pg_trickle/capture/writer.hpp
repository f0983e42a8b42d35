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

// The server's callbacks. No entry is held back unless both were registered before the transaction began.
void on_transaction_end(XactEvent event, void* argument);
void on_subtransaction_end(SubXactEvent event, SubTransactionId ending, SubTransactionId parent,
                           void* argument);

}  // namespace pg_trickle::capture
