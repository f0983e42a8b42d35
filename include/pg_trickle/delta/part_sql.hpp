// The statements that concern only a part of a stage: the rows that meet a condition on its keys. Their rows
// are those of any delta; see builder.hpp.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// The stage's rows, from just the source rows that meet those of `bounds` that concern them.
Rel whole_within(const Plan& plan, const Stage& stage, const Exprs& bounds);
// Replaces the part by that of `rows`, or if they are null, removes it.
std::string replace_part_sql(const Plan& plan, const Stage& stage, const Expr& part, const Rel& rows);
// Adds those of that part of `rows` whose `keys` no stored row has.
std::string add_lacking_sql(const Plan& plan, const Stage& stage, const Expr& part, const Rel& rows,
                            const ColumnList& keys);
// The stored rows of the part, and the others of `rows`. Its columns are called `names`.
std::string around_part_sql(const Plan& plan, const Stage& stage, const Expr& part, const Rel& rows,
                            const Strings& names);
// One value: how many stored rows the part has.
std::string count_part_sql(const Plan& plan, const Stage& stage, const Expr& part);

}  // namespace pg_trickle::delta
