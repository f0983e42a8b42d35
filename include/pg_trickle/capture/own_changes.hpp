// What this session knows of its own changes. With it a read can fold the rows of a statement that is still
// running, and go on from where an earlier read stopped.
#pragma once

#include "pg_trickle/capture/entry.hpp"
#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::capture {

class Recorder;

struct OwnChanges {
  // Of the current transaction.
  uint64 tables = 0;  // the bit_of() each
  CommandId last_command = 0;
  SubTransactionId last_subtransaction = InvalidSubTransactionId;
  bool may_be_queued = false;  // a row may be visible while it waits for its trigger
  bool is_journaling = false;

  // Changes whenever the journal misses something, such as a rollback or a gap.
  uint64 epoch = 0;
  uint64 journaled = 0;  // how many changes ever were

  static uint64 bit_of(Oid table) { return uint64{1} << table % 64; }
};
inline constinit OwnChanges own_changes;

// These raise errors the server's way.
// For a recorder that has a change, until it has written its last. The first returns what the second takes.
size_t list_recorder(const Recorder& recorder, Oid source, CommandId command);
void unlist_recorder(size_t place);
// Call while `is_journaling`, with an entry for the one change. Its record is `header` and then its own.
void add_to_journal(const Entry& entry, std::string_view header);
// For anything but a recorded change that bears on what a stream table lacks: a gap, an event, a new state.
void note_own_alteration(Oid table);
void end_own_transaction(bool committed);
void abort_own_subtransaction(SubTransactionId ending);

// Whether a row of this transaction's may be visible and not yet recorded.
bool may_have_queued_changes();
// The records that running statements have yet to finish.
std::vector<Entry> unfinished_entries();

// Has the transaction's further changes kept in memory, until they are many and nobody has called this again.
void keep_journal();
// Visits those after the first `journaled`. False if some have been forgotten.
bool read_journal(uint64 journaled, const std::function<void(const Entry&)>& visit);

}  // namespace pg_trickle::capture
