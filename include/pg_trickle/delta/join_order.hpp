// The order of a wide join. The planner's search grows exponentially with the tables, and past a dozen it
// guesses; but a delta only needs to start at its few rows and follow the join conditions.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// The planner is then told to keep our order, but for this many tables at a time.
inline constexpr int kTablesReordered = 2;
bool is_wide(const Rel& body);
// Not where it would have to scan a table for the changes to one input, and a search is still affordable.
// That may find a shorter way in from the other end, as the query's own plan does.
bool keeps_join_order(const Plan& plan, const Stage& stage, const std::set<Input>& changed);

// The same rows, with each run of joins left-deep: first the table that a change drives, and then always one
// that a condition connects to those before it.
Rel in_driving_order(const Rel& rel);

}  // namespace pg_trickle::delta
