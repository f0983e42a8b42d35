#include "pg_trickle/scheduler/demand.hpp"

#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/scheduler/shared.hpp"

namespace pg_trickle::scheduler {

void note_read(const catalog::Definition& definition) {
  if (definition.schedule != "calculated" || !pg::preloaded() || RecoveryInProgress()) return;
  static auto* noted_at = new std::map<Oid, policy::Instant>;
  policy::Instant& last = (*noted_at)[definition.table];
  const policy::Instant now = present();
  if (std::chrono::abs(now - last) < policy::kIntervalWhileRead / 2) return;
  last = now;
  {
    const policy::TableKey key{MyDatabaseId, definition.table};
    const Locked state;
    const auto noted = std::span(state->reads).first(state->read_count);
    if (noted.size() == state->reads.size() || std::ranges::count(noted, key) > 0) return;
    state->reads[state->read_count++] = key;
  }
  wake_scheduler();
}

std::vector<policy::TableKey> take_reads() {
  const Locked state;
  return {state->reads.begin(), state->reads.begin() + std::exchange(state->read_count, 0)};
}

}  // namespace pg_trickle::scheduler
