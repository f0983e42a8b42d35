// Whether a stream table's query gives the rows of one level of a reader's, and how.
#pragma once

#include "pg_trickle/matching/obstacle.hpp"
#include "pg_trickle/matching/stored_query.hpp"

namespace pg_trickle::matching {

struct Match {
  // A query with the level's rows that reads the table, or null. It shares nodes with the level.
  Query* replacement = nullptr;
  Obstacle obstacle{Obstacle::OtherJoins};
  // Whether other constants might have led to another outcome, though the table has neither.
  bool turns_on_constants = false;

  // Keeps the better of the two.
  void consider(const Match& other);
};

// The level must be in normal form, and have no volatile function. With `only_rows`, its order is of no
// concern.
Match match(const Level& level, const Form& form, bool only_rows = false);

}  // namespace pg_trickle::matching
