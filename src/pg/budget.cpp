#include "pg_trickle/pg/budget.hpp"

#include <atomic>

#include "pg_trickle/pg/scope.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/pg/shared_memory.hpp"
#include "pg_trickle/policy/budget.hpp"

extern "C" {
#include <optimizer/cost.h>
}

namespace pg_trickle::pg {
namespace {

constexpr size_t kComponents = 5;

// One counter for each component.
using Row = std::array<std::atomic<int64_t>, kComponents>;

// These rows are followed by one of current use for each backend.
enum RowNumber : size_t { Peaks, Hits, LastHits, FirstBackend };

std::span<Row> rows;

struct Gauges {
  static constexpr const char* kName = "pg_trickle gauges";
  static size_t size() { return sizeof(Row) * (FirstBackend + MaxBackends); }
  static void attach(void* memory, bool fresh) {
    rows = {static_cast<Row*>(memory), size() / sizeof(Row)};
    if (fresh) std::uninitialized_value_construct(rows.begin(), rows.end());
  }
};

std::atomic<int64_t>& counter(size_t row, Component component) {
  return rows[row][static_cast<size_t>(component)];
}

size_t own_row() { return FirstBackend + (MyProc - ProcGlobal->allProcs); }

void clear_own_row(int /*code*/, Datum /*argument*/) {
  for (auto& used : rows[own_row()]) used = 0;
}

}  // namespace

[[gnu::hot]] int64_t limit_bytes(Component component) {
  const policy::BudgetSplit split = policy::split_budget(settings().memory_budget_mb);
  switch (component) {
    case Component::DeltaPipeline:
      return split.delta_pipeline;
    case Component::ChangeBuffer:
      return split.change_buffer;
    case Component::InvalidationRing:
      return split.invalidation_ring;
    case Component::TemplatePlanCache:
      return split.template_plan_cache;
    case Component::DagQueue:
      return split.dag_queue;
  }
  pg_unreachable();
}

void fit_bulk_work_to_budget(const LocalSettings& settings) {
  constexpr int64 kLeastWorkMemKb = 64;
  const int64 ceiling_kb = limit_bytes(Component::DeltaPipeline) / 1024;
  // The workers of an index build share this, but those of a query each get the whole of work_mem.
  if (maintenance_work_mem > ceiling_kb) settings.set("maintenance_work_mem", std::to_string(ceiling_kb));
  const int64 each_kb = ceiling_kb / kSortsAtOnce / (max_parallel_workers_per_gather + 1);
  if (work_mem > each_kb) settings.set("work_mem", std::to_string(std::max(each_kb, kLeastWorkMemKb)));
}

void report_use(Component component, int64_t bytes) {
  if (!preloaded() || MyProc == nullptr || own_row() >= rows.size()) return;
  static bool clears_at_exit = false;
  if (!std::exchange(clears_at_exit, true)) on_shmem_exit(clear_own_row, 0);
  counter(own_row(), component) = bytes;
  std::atomic<int64_t>& peak = counter(Peaks, component);
  for (int64_t seen = peak; seen < bytes && !peak.compare_exchange_weak(seen, bytes);) {
  }
}

void count_limit_hit(Component component) {
  if (!preloaded()) return;
  ++counter(Hits, component);
  counter(LastHits, component) = GetCurrentTimestamp();
}

Usage usage(Component component) {
  if (!preloaded()) return {};
  Usage result{0, counter(Peaks, component), counter(Hits, component), counter(LastHits, component)};
  for (size_t row = FirstBackend; row < rows.size(); ++row) {
    result.used_bytes = std::max(result.used_bytes, counter(row, component).load());
  }
  return result;
}

bool preloaded() { return !rows.empty(); }

void reserve_gauges() {
  if (process_shared_preload_libraries_in_progress) reserve_shared_memory<Gauges>();
}

}  // namespace pg_trickle::pg
