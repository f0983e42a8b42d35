// The reach rule's question: for which rows may a subquery or an outer join's other side have changed?
#pragma once

#include "pg_trickle/delta/weights.hpp"

namespace pg_trickle::delta {

// A row of the stage is reached when some row of `changes` satisfies `conditions` together with it. This may
// hold for too many rows, never for too few.
struct Reach {
  Rel changes;
  std::vector<Expr> conditions;
  // The stage's body, perhaps cut down to rows that can be reached.
  Rel body;
};

std::vector<Reach> find_reaches(const Plan& plan, Weights& weights, const Rel& body);

}  // namespace pg_trickle::delta
