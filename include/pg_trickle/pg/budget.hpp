// The ceilings derived from pg_trickle.memory_budget_mb, and cluster-wide gauges of their use.
#pragma once

#include <cstdint>

namespace pg_trickle::pg {

enum class Component { DeltaPipeline, ChangeBuffer, InvalidationRing, TemplatePlanCache, DagQueue };

struct Usage {
  int64_t used_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t limit_hits = 0;
  int64_t last_hit_at = 0;  // a TimestampTz
};

// The ceiling of one refresh's pipeline, one source's buffer, one process's cache, or the shared structure.
int64_t limit_bytes(Component component);
// Sets this process's use of the component.
void report_use(Component component, int64_t bytes);
void count_limit_hit(Component component);
// The largest use by any process.
Usage usage(Component component);

// Whether the library was in shared_preload_libraries. Without that the gauges do nothing.
bool preloaded();
void reserve_gauges();

// How many times work_mem one statement is taken to need.
inline constexpr int64_t kSortsAtOnce = 8;

class LocalSettings;
// For work that the server may share among processes: lowers its settings for memory where together they
// would pass the ceiling of the delta pipeline.
void fit_bulk_work_to_budget(const LocalSettings& settings);

}  // namespace pg_trickle::pg
