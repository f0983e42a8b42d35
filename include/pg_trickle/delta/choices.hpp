// Where SQL leaves a choice: a tie under LIMIT, the order of a list, which of 1.0 and 1.00 stands for both.
// The answer follows from where rows lie and from the plan, so it can change with no change to capture.
//
// An uncorrelated choice is a stage of its own, whose rows are only ever removed by their ctid. A correlated
// one is evaluated where it stands, and a weight of -1 would evaluate it again to learn what to take back. So
// either the stage takes its rows back by a stored key, or the choice is *settled*: its input is put in an
// order that depends on captured values alone. The first is preferred, since it reads no ties.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// Whether two stages that both evaluate the tree might get different rows.
bool may_choose(const Query& query, const Rel& rel);
// Gives the stage a `choice_key` if that serves, and settles the choices that it does not cover.
void secure_choices(const Plan& plan, Stage& stage);
// Makes the stage `only_by_key`, if its columns have a key and that is safe.
void take_back_by_key(const Plan& plan, Stage& stage);
// The rows for which the subqueries at the top of the tree are evaluated.
Rel rows_under_lookups(const Rel& body);

}  // namespace pg_trickle::delta
