// The statistics of an IMMEDIATE table quote its stored rows, so pg_stats must not show them to every reader.
#pragma once

#include "pg_trickle/pg/error.hpp"

namespace pg_trickle::immediate {

// Gives a scan of pg_statistic a condition that leaves those out. It raises errors the server's way.
void hide_statistics(PlannerInfo* root, RelOptInfo* rows);

}  // namespace pg_trickle::immediate
