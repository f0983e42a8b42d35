// How a read of an IMMEDIATE table is answered: by a fold, or by the table's query.
#pragma once

#include "pg_trickle/catalog/reason.hpp"
#include "pg_trickle/immediate/conditions.hpp"
#include "pg_trickle/refresh/overlay.hpp"

namespace pg_trickle::immediate {

using refresh::Overlay;
using refresh::Unfoldable;

struct Answer {
  // Null if the query itself must be run.
  std::shared_ptr<const Overlay> overlay{};
  int64 changes = 0;  // to sources, that it folds in
  // Why there is no overlay: the table's own reason, and then that of each table upstream that it names.
  std::vector<catalog::Reason> why{};
  // It is for the rows that meet these.
  Conditions conditions{};
  // Set if there is no overlay, but conditions on other columns than these might give one.
  std::optional<Conditions::Columns> only_for{};

  [[nodiscard]] bool serves(const Conditions& asked) const {
    return asked.include(conditions) && (!only_for || only_for == asked.columns());
  }
  [[nodiscard]] bool serves_all() const { return conditions.empty() && !only_for; }
};

// Runs `body` in a sub-transaction, where there can be one. False if it fails on its data, or a standby
// interrupts it.
bool succeeds_in_read(const std::function<void()>& body);

// `reader` is the statement that has this snapshot if it has not begun to run, and otherwise null.
Answer answer_for(Oid table, Snapshot snapshot, const Conditions& asked, const EState* reader);
// The same if it is known without any work.
std::optional<Answer> known_answer(Oid table, Snapshot snapshot, const Conditions& asked);

}  // namespace pg_trickle::immediate
