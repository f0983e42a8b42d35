// Cuts a query into stages, so that each has at most one Blocking operator, at its top.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// Whether the tree is cheaper to evaluate in several places than to store.
bool is_repeatable(const Rel& rel);

class Splitter {
 public:
  explicit Splitter(Query& whole) : query(whole) {}
  std::vector<Stage> finish() &&;

  Query& query;

  // Makes the tree a stage, and returns its scan. A correlated tree has no rows of its own to store; it stays
  // part of the lookup that evaluates it.
  Rel store(const Rel& body);
  // Stores it unless it is Linear.
  Rel linear(const Rel& rel);
  // Stores it unless it is Linear and reads only stages: where one change can affect every row, those rows
  // are read from a stage and not from the sources.
  Rel stored(const Rel& rel);

 private:
  Rel cut(const Rel& rel);
  Rel cut_shared(const Rel& rel);
  Rel store_recursion(const Recursive& recursive, std::vector<Rel> inputs);
  Rel with_keys_indexable(const Rel& rel);

  std::vector<Stage> stages_;
  std::map<Rel, Rel> shared_;
  ColumnSet join_keys_;
};

}  // namespace pg_trickle::delta
