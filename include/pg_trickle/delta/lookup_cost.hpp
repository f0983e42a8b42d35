// What a stage's joins, subqueries and bounds make a small change read, whatever its rule.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// Nothing if an index leads from each change to the rows that it affects.
std::optional<Cost> cost_of_lookups(const Plan& plan, const Stage& stage);

}  // namespace pg_trickle::delta
