// Which lookups a change to each table of a tree makes.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// The leaf that each column comes from, through what is computed from one leaf alone.
std::map<ColumnId, const Node*> origins(const Rel& rel);

// The columns by which the tree's equalities and bounds look rows up: a list for each table and each other
// that it is tied to.
std::set<ColumnList> join_columns(const Rel& rel);

// Lists of such columns, each with the inputs whose changes are followed through it; with none for all. A
// change goes from table to table by a key where it can, and so leaves some ties unused.
std::map<ColumnList, std::set<Input>> lookups_by_input(const Plan& plan, const Rel& rel);

}  // namespace pg_trickle::delta
