// Builds the level that reads a stream table in place of the relations that it covers.
#pragma once

#include "pg_trickle/matching/columns.hpp"
#include "pg_trickle/matching/match.hpp"

namespace pg_trickle::matching {

// Keeps the planner from merging the level into its parent, and from moving the parent's conditions into it.
void keep_apart(Query* level);

class Replacement {
 public:
  // It begins as the level itself, but for its FROM and WHERE. `rest` is what of those the table does not
  // cover.
  Replacement(Pairing& pairing, const Form& form, const Join& rest);

  // These leave out a step that the table has taken.
  void drop_grouping() const;
  void drop_distinct() const;
  void drop_limit() const;
  // Adds a condition, on the table's columns, to be tested after the others.
  void filter(Node* condition);
  // `translate` computes the outputs, and any HAVING, from the table's columns.
  Match finish(const Columns::Translation& translate);

  Query* query;
  Columns columns;

 private:
  void add_entries(const Join& rest);
  void place_conditions(const Join& rest);
  Node* joined(const Join& rest);
  void translate_outputs(const Columns::Translation& translate);
  [[nodiscard]] bool drop_unused_ctes() const;

  Pairing& pairing_;
  const Form& form_;
  int number_;
  std::vector<Node*> where_;
};

}  // namespace pg_trickle::matching
