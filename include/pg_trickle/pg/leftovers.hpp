// The cursors, advisory locks and random seed that another role's code would leave with the session, or take
// from it.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::pg {

class Leftovers {
 public:
  // Notes those that the session has now. For a caller with that role's privileges, it
  // `keeps_transaction_locks`.
  explicit Leftovers(bool keeps_transaction_locks);
  // Closes and releases any others.
  void discard() const;
  // After an error. The abort itself sees to all but the session's locks.
  void discard_at_abort() &&;

  static bool is_advisory(Oid function) {
    return (function >= F_PG_ADVISORY_LOCK_INT8 && function <= F_PG_ADVISORY_UNLOCK_ALL) ||
           (function >= F_PG_ADVISORY_XACT_LOCK_INT8 &&
            function <= F_PG_TRY_ADVISORY_XACT_LOCK_SHARED_INT4_INT4);
  }
  // Call with each function that the executor looks up. True if it has to do with any of these.
  static bool note_lookup(Oid function);
  // Call when the other role looks one of those up. True if it could reach what the session has.
  bool note_use(Oid function);

  // In between, the session's cursors cannot be listed, fetched from or closed.
  void hide_cursors();
  void reveal_cursors() noexcept;

 private:
  void reseed() const;
  void release_locks(bool of_transaction) const;

  bool keeps_transaction_locks_;
  std::set<std::string> cursors_;
  std::vector<Portal> hidden_;
  std::vector<LockInstanceData> locks_;
  bool sets_seed_ = false;
};

}  // namespace pg_trickle::pg
