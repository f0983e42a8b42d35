// Answers a read by running the table's query, as its owner.
#pragma once

#include "pg_trickle/pg/rows.hpp"

namespace pg_trickle::immediate {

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
