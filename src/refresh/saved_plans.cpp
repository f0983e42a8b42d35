#include "pg_trickle/refresh/saved_plans.hpp"

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::refresh {
namespace {

constexpr int64 kLargePlanBytes = int64{256} * 1024;
// For how many rounds an unused statement is remembered.
constexpr int64 kRoundsIfLarge = 12;
constexpr int64 kRoundsIfSmall = 256;

int64 bytes_of(SPIPlanPtr plan) {
  int64 total = 0;
  for (const CachedPlanSource* source :
       pg::items<CachedPlanSource>(plan != nullptr ? SPI_plan_get_plan_sources(plan) : NIL)) {
    total += static_cast<int64>(MemoryContextMemAllocated(source->context, true));
    if (source->gplan != nullptr)
      total += static_cast<int64>(MemoryContextMemAllocated(source->gplan->context, true));
  }
  return total;
}

}  // namespace

SPIPlanPtr SavedPlans::get(const std::string& key, const std::function<SPIPlanPtr()>& prepare) {
  Saved& saved = saved_[key];
  saved.recurs = saved.recurs || (saved.used_in >= 0 && saved.used_in < round_);
  saved.used_in = round_;
  used_ = true;
  if (!saved.plan) {
    SPIPlanPtr prepared = prepare();
    PG(SPI_keepplan(prepared));
    saved.plan.reset(prepared);
  }
  return saved.plan.get();
}

void SavedPlans::sweep() {
  if (!std::exchange(used_, false)) return;
  for (auto entry = saved_.begin(); entry != saved_.end();) {
    Saved& saved = entry->second;
    const int64 idle = round_ - saved.used_in;
    const bool large = !saved.plan || bytes_of(saved.plan.get()) >= kLargePlanBytes;
    if (large && idle > 0 && !saved.recurs) saved.plan.reset();
    entry = idle > (large ? kRoundsIfLarge : kRoundsIfSmall) ? saved_.erase(entry) : std::next(entry);
  }
  ++round_;
}

int64 SavedPlans::bytes() const {
  int64 total = 0;
  for (const auto& entry : saved_) total += bytes_of(entry.second.plan.get());
  return total;
}

}  // namespace pg_trickle::refresh
