// The statements that say how a stage's table must change. builder.hpp describes their rows.
#pragma once

#include "pg_trickle/delta/builder.hpp"

namespace pg_trickle::delta {

// From the deltas of the `changed` inputs, of which the stage must have at least one.
std::string delta_sql(const Plan& plan, const Stage& stage, const Changed& changed, const Variant& variant,
                      const Circumstances& circumstances = {});
// The same for additions to a stage that passes rows through. They need no sort, and come as they are found.
std::string append_sql(const Plan& plan, const Stage& stage);
// From the current contents of all of its inputs.
std::string recompute_sql(const Plan& plan, const Stage& stage);
// From `query`, which has the stage's columns.
std::string replace_sql(const Plan& plan, const Stage& stage, const std::string& query);

// Just the stage's rows, for a table that is empty.
std::string fill_sql(const Plan& plan, const Stage& stage);
// For people: every statement of a change to all of its inputs.
std::string explained_sql(const Plan& plan, const Stage& stage);

}  // namespace pg_trickle::delta
