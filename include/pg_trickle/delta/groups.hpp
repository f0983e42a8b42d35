// Finding the rows of chosen groups in the input of a Blocking operator, for the rules that evaluate groups
// again.
#pragma once

#include <functional>

#include "pg_trickle/delta/builder.hpp"

namespace pg_trickle::delta {

// The stage that the operator reads its rows from, if it stores the operator's keys. It is searched by their
// hash.
std::optional<int> stage_holding_keys(const Node& node);
// Whether its input is a union of stages that each have one row for a group of its keys.
bool unites_groups(const Plan& plan, const Node& node);
// Whether a key is so computed that no index on a source leads from it to its rows.
bool has_unsearchable_keys(const Query& query, const Node& top);
// Asks for the indexes that rederive_groups() needs.
void index_groups(Plan& plan, const Stage& stage);

// The rows whose `keys` are those of a row of `groups`, in disjoint parts. `any` has a row if its part may
// have one.
struct Matches {
  Rel rows;
  Rel any;
};
std::vector<Matches> rows_of_groups(Builder& builder, const Rel& rows, const ColumnList& keys,
                                    const Named& groups);

// Adds to the delta what `evaluate` makes of the input rows of the groups in `affected`, whose columns stand
// for the stage's keys. It may be called for several disjoint sets of groups.
void rederive_groups(Builder& builder, const Named& affected, const std::function<Rel(const Rel&)>& evaluate);
// Removes their stored rows.
void remove_groups(Builder& builder, const Named& affected);

}  // namespace pg_trickle::delta
