// A transaction's small records wait in its backend's memory, up to a page of them, and are written together
// just before it commits or prepares.
#pragma once

#include "pg_trickle/capture/entry.hpp"
#include "pg_trickle/capture/target.hpp"

namespace pg_trickle::capture {

// All of these raise errors the server's way.

// Keeps a copy of the entry. False if the caller must write it itself.
bool hold(Target& target, const Entry& entry);
// Oldest first, and valid until this transaction's next write.
std::span<const Entry> unflushed_entries();

// The server's callbacks. Nothing is held unless both were registered before the transaction began.
void on_transaction_end(XactEvent event, void* argument);
void on_subtransaction_end(SubXactEvent event, SubTransactionId ending, SubTransactionId parent,
                           void* argument);

}  // namespace pg_trickle::capture
