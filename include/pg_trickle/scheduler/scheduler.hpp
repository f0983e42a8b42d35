// The cluster's one scheduler process, which hands jobs to workers connected to each database.
#pragma once

namespace pg_trickle::scheduler {

// Call from _PG_init while preloading.
void install();

}  // namespace pg_trickle::scheduler
