// A reader's position in every buffer: a snapshot, and how far the reading transaction itself had come.
// An LSN, a sequence or a clock would each lose transactions that commit late.
#pragma once

#include "pg_trickle/catalog/ledger.hpp"

namespace pg_trickle::capture {

// Transaction ids here carry their epoch.

// Every id that is still in use is within 2^31 of any recent one.
inline int64 widen(TransactionId xid, int64 recent) {
  return recent + static_cast<int32>(xid - static_cast<TransactionId>(recent));
}

// Which writers a live snapshot sees, if they have not aborted. It needs no id of its own, and works on a
// standby.
class Visibility {
 public:
  explicit Visibility(Snapshot snapshot);
  [[nodiscard]] bool sees(int64 transaction, CommandId command) const;

 private:
  Snapshot snapshot_;
  int64 own_;
  int64 oldest_running_;
  int64 first_unstarted_;
};

class Frontier {
 public:
  explicit Frontier(Snapshot snapshot);
  explicit Frontier(const catalog::Integers& stored);
  [[nodiscard]] catalog::Integers stored() const;

  // Whether the transaction had ended. The reader's own had not.
  [[nodiscard]] bool sees(int64 transaction) const;
  [[nodiscard]] bool sees(int64 transaction, CommandId command) const;
  // The same for each one in a range.
  [[nodiscard]] bool sees_all(int64 oldest, int64 newest) const;
  // Whether, of the transactions before `limit`, `now` sees no more than this does.
  [[nodiscard]] bool keeps_up_with(const Visibility& now, int64 limit) const;
  // Whether a capture that became valid at that point has recorded everything that this frontier has not
  // seen.
  [[nodiscard]] bool follows(int64 transaction, CommandId command) const;
  // Its transaction has found the sources unchanged, so the captures that it has validated until now count.
  void note_sources_unchanged();
  bool operator==(const Frontier&) const = default;

 private:
  int64 own_;
  int64 own_command_;
  int64 unchanged_until_;  // a command
  int64 first_unstarted_;
  catalog::Integers running_;  // sorted
};

// For an id that is not in the future.
int64 with_epoch(TransactionId xid);
// Assigns one if need be.
int64 current_transaction();

}  // namespace pg_trickle::capture
