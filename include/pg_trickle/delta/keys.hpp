// Finds each stage's natural key. A key only makes refreshes cheaper: a wrong one could not make them wrong.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// Sets the stage's unique key, and from it the locators that its rule starts with.
void choose_locators(const Plan& plan, Stage& stage);

// What a row of the result stands for: a key without the columns that the rest of it determine, as a ticket's
// number does its status. `more_keys` are attribute numbers, by source.
std::optional<ColumnList> result_key(const Plan& plan, const std::map<int, std::vector<int>>& more_keys);

bool is_unique(const Plan& plan, const Rel& rows, const ColumnSet& columns);
// A key of the one source that `rows` only filter and extend, if they do and it has one.
std::optional<ColumnList> source_key(const Query& query, const Rel& rows);

}  // namespace pg_trickle::delta
