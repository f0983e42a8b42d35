// Finds each stage's natural key. A key only makes refreshes cheaper: a wrong one could not make them wrong.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// Sets the stage's unique key, and from it the locators that its rule starts with.
void choose_locators(const Plan& plan, Stage& stage);

}  // namespace pg_trickle::delta
