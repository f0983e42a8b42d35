// Which rows of a plan's inputs can matter to the result's rows that meet some conditions.
//
// A condition goes down the tree as a key does (lineage.hpp), and across joins and into subqueries by their
// equalities. With "tickets.tenant = 7", "tickets.tenant = users.tenant" gives the same test for users. And
// "comments.ticket = tickets.id" gives a *tie*: a comment matters only if its ticket is among the ids of the
// tickets that do.
//
// The result's rows that meet the conditions stay the same whatever becomes of the rows that fail the tests.
// So a change to such a row can be left out, provided that each tie has the values of the old rows and the
// new.
#pragma once

#include "pg_trickle/delta/lineage.hpp"

namespace pg_trickle::delta {

struct KeyTest {
  int condition;  // the ties are numbered after those that were given
  Derivation derivation;
  bool operator==(const KeyTest&) const = default;
};
// A row must pass them all.
using KeyTests = std::vector<KeyTest>;

// The values of `column` in the rows of a source that pass `tests`. These refer only to earlier ties.
struct Tie {
  Rel scan;
  ColumnId column;
  KeyTests tests;
};

struct Relevance {
  // A row matters if it does to any use of its table. An input that is absent matters whole. A stage's tests
  // never part rows that its rule maintains together, and the stream table is among the stages.
  std::map<Input, std::vector<KeyTests>> uses;
  std::vector<Tie> ties;
};

// Each condition is given as the outputs that it tests. It must not tell apart values that are equal.
Relevance find_relevance(const Plan& plan, const std::vector<ColumnList>& conditions);

}  // namespace pg_trickle::delta
