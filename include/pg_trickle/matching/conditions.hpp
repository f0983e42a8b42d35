// Whether a table's conditions follow from a query's, and which of the query's are then left to test.
#pragma once

#include "pg_trickle/matching/obstacle.hpp"
#include "pg_trickle/matching/terms.hpp"

namespace pg_trickle::matching {

// A level of a reader's query and one of a table's, with the same places for the relations that they share.
struct Pairing {
  const Level& asked;
  const Level& stored;
  std::vector<int> covered;  // the relations of `asked` that stand for those of `stored`, in their order
  Terms asked_terms;
  Terms stored_terms;
  // Whether other constants in the query might have led to another outcome, though the table has neither.
  bool& turns_on_constants;

  [[nodiscard]] bool covers(int relation) const { return asked_terms.place_of(relation) != 0; }
};

// The conditions of `asked` that the table's rows may not meet; nothing if it may lack rows that meet them
// all. Columns that are identical in each of its rows get one term.
std::optional<std::vector<Condition>> remaining_conditions(Pairing& pairing);

// Whether the condition lets through only one value of a key that is compared by `equality`.
bool fixes_key(Pairing& pairing, Node* condition, Node* stored_key, Oid equality);

}  // namespace pg_trickle::matching
