// What is known of a tree's rows: their keys, where they are never NULL, and what a lookup among them costs.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// Sets the stage's unique key, and from it the locators that its rule starts with. They only make refreshes
// cheaper: a wrong one could not make them wrong.
void choose_locators(const Plan& plan, Stage& stage);
// Has a stage that runs its query whole locate rows by the key that another plan found for them, so that a
// changed row is updated.
void borrow_key(const Stage& from, Stage& to);

// What a row of the result stands for: a key without the columns that the rest of it determine, as a ticket's
// number does its status. `more_keys` are attribute numbers, by source.
std::optional<ColumnList> result_key(const Plan& plan, const std::map<int, std::vector<int>>& more_keys);

bool is_unique(const Plan& plan, const Rel& rows, const ColumnSet& columns);
// The columns that a source's constraint keeps from being NULL, and that nothing has padded since.
ColumnSet never_null(const Plan& plan, const Rel& rows);
// A key of the one source that `rows` only filter and extend, if they do and it has one.
std::optional<ColumnList> source_key(const Query& query, const Rel& rows);

// What the stage's joins, subqueries and bounds make a small change read, whatever its rule. Nothing if an
// index leads from each change to the rows that it affects.
std::optional<Cost> cost_of_lookups(const Plan& plan, const Stage& stage);

}  // namespace pg_trickle::delta
