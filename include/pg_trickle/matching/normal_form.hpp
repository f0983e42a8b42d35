// Takes out of a query the differences that only its spelling makes, and leaves a query that can be planned.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::matching {

// What a query's rows are does not depend on security barriers, but what it may evaluate does.
enum class Barriers { Kept, Ignored };

// In place, at every level: simple subqueries are merged into their parents, the outputs that nobody reads
// become NULL, no column is named through a join, and a plain DISTINCT is a GROUP BY.
void normalize(Query* query, Barriers barriers);

// Those in FROM, in WITH and in expressions, and not theirs in turn.
std::vector<Query*> sublevels(Query* level);
// A level with the same rows that has the set operation as a subquery, and keeps the order and limit.
Query* around_set_operation(Query* level);
// For a place in a range table that nothing refers to any more.
RangeTblEntry* unused_entry();

}  // namespace pg_trickle::matching
