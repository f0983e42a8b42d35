// The SQL that applies one batch of changes to a stage's table.
//
// The batch is the named relation "batch", with the stage's columns as s1, s2 and so on. If it `removes` rows
// it also has `stored`, the ctid of the row to replace or NULL, and `keep`, which is false for a deletion.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

std::string merge_sql(const Stage& stage, bool removes);
// Has a row if, after the merge, the table lacks one that the batch gave it.
std::string altered_rows_sql(const Plan& plan, const Stage& stage, bool removes);

}  // namespace pg_trickle::delta
