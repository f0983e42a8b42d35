// Finds each stage's natural key. A key only makes refreshes cheaper: a wrong one could not make them wrong.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// Sets the stage's unique key, and from it the locators that its rule starts with.
void choose_locators(const Plan& plan, Stage& stage);

bool is_unique(const Plan& plan, const Rel& rows, const ColumnSet& columns);
// A key of the one source that `rows` only filter and extend, if they do and it has one.
std::optional<ColumnList> source_key(const Query& query, const Rel& rows);

}  // namespace pg_trickle::delta
