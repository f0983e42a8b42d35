// How one snapshot's reads of an IMMEDIATE table are answered: by a fold, or by the table's query.
#pragma once

#include "pg_trickle/immediate/backlog.hpp"

namespace pg_trickle::immediate {

struct Answer {
  // Null if the query itself must be run.
  std::shared_ptr<const Overlay> overlay{};
  int64 changes = 0;  // to sources, that it folds in
  // Why there is no overlay: the table's own reason, and then that of each table upstream that it names.
  std::vector<catalog::Reason> why{};

  // Then the query may too.
  [[nodiscard]] bool delta_failed() const {
    return !why.empty() && why.back().cause == catalog::Reason::DeltaFailed;
  }
};

// `reader` is the statement that has this snapshot if it has not begun to run, and otherwise null.
Answer answer_for(Oid table, Snapshot snapshot, const EState* reader);

// That a column equals a value, by one of the server's own operators.
struct Sought {
  int position;  // among the live columns
  Oid op;
  Datum value;
};

// Adds the rows that meet all of `sought` and `pruning` to `rows`, with the table's live `columns`.
void run_query(Relation relation, Snapshot snapshot, const std::vector<Sought>& sought, const List* pruning,
               TupleDesc columns, Tuplestorestate* rows);

}  // namespace pg_trickle::immediate
