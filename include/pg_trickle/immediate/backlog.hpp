// The changes that a reader's snapshot sees and a stream table's stored rows, on that snapshot, lack.
#pragma once

#include "pg_trickle/refresh/assess.hpp"
#include "pg_trickle/refresh/costs.hpp"
#include "pg_trickle/refresh/overlay.hpp"
#include "pg_trickle/refresh/stages.hpp"

namespace pg_trickle::immediate {

using refresh::Overlay;
using refresh::Unfoldable;

// Works on the active snapshot, and throws Unfoldable where a read cannot go by deltas.
class Backlog {
 public:
  // `reader` is a statement that has not begun to run, or null. With `despite_withdrawals`, the changes
  // say nothing of the rows that left with a partition.
  Backlog(refresh::Compiled& compiled, const EState* reader, bool despite_withdrawals = false);

  // Adds what an IMMEDIATE source has pending itself.
  void add_upstream(int source, std::shared_ptr<const Overlay> overlay);
  // Nothing keeps the buffers for a reader, so call this after the last use of `work`.
  void require_retained() const;

  refresh::Work work;
  refresh::ChangeSize size;

 private:
  void add_source(int number, const EState* reader, bool despite_withdrawals);

  refresh::Compiled& compiled_;
  state::State state_;
  refresh::Assessment assessment_;
};

}  // namespace pg_trickle::immediate
