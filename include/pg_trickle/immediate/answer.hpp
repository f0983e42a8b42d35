// Decides how one snapshot's reads of an IMMEDIATE table are answered.
#pragma once

#include "pg_trickle/immediate/overlay.hpp"

namespace pg_trickle::immediate {

struct Answer {
  // Null if the query itself must be run.
  std::shared_ptr<const Overlay> overlay{};
  int64 changes = 0;          // to sources, that it folds in
  std::string why{};          // there is no overlay
  bool delta_failed = false;  // so the query may too
};

// `reader` is the statement that has this snapshot if it has not begun to run, and otherwise null.
Answer answer_for(Oid table, Snapshot snapshot, const EState* reader);

}  // namespace pg_trickle::immediate
