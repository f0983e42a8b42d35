// IR to SQL.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// SELECT `items` over the rows of `rel`, with a line for each subquery and clause.
std::string select(const Plan& plan, const Rel& rel, const Strings& items, int indent = 0);

// An input's delta is a named relation: a source's has a column aN for each captured attribute N, a stage's
// has the columns s1, s2 and so on, and both end with the weight w.
std::string delta_name(Input input);

}  // namespace pg_trickle::delta
