// How one memory budget becomes five ceilings.
#pragma once

#include <algorithm>
#include <cstdint>

namespace pg_trickle::policy {

inline constexpr int64_t kRingEntryBytes = 16;
// The ring is allocated at server start, so a budget raised later cannot take it past this.
inline constexpr int64_t kMaxRingEntries = 16384;
inline constexpr int64_t kQueueEntryBytes = 64;

// In bytes. The first four are memory and add up to the budget.
struct BudgetSplit {
  int64_t delta_pipeline;
  int64_t template_plan_cache;
  int64_t invalidation_ring;
  int64_t dag_queue;
  int64_t change_buffer;
};

constexpr BudgetSplit split_budget(int64_t megabytes) {
  const int64_t total = megabytes * 1024 * 1024;
  const int64_t pipeline = total / 4 * 3;
  const int64_t ring = std::min(total / 4096, kMaxRingEntries * kRingEntryBytes);
  const int64_t queue = total / 2048;
  return {pipeline, total - pipeline - ring - queue, ring, queue, total * 8};
}

}  // namespace pg_trickle::policy
