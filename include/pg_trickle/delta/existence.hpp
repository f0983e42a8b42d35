// Subqueries that only ask whether a key exists, without a stored copy of the rows that ask.
//
// "L WHERE EXISTS (R with L's key)" is a join of L with R's distinct keys. Those need not be stored either,
// since their delta follows from R and its own. A key whose weights add up to n > 0 is new if R now has no
// more than n rows with it, and one whose weights add up to less than 0 is gone if R has none.
#pragma once

#include "pg_trickle/delta/derivative.hpp"

namespace pg_trickle::delta {

// The same rows as a Linear tree, whose lookups are all `counted`. Null if some other kind is in the way.
Rel with_counted_lookups(Query& query, const Rel& rel);

// What a counted lookup's changed keys do to the rows on its left as they were before the change. `left` is
// the delta of those rows and `right` that of the subquery's table.
Terms flipped_rows(Builder& builder, const Node& lookup, const Terms& left, const Terms& right);
// The subquery's table, without the conditions that tie it to the rows on the left.
Rel counted_rows(const Node& lookup);

}  // namespace pg_trickle::delta
