// Reads a database's stream tables and works out their schedules.
#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/catalog/ledger.hpp"
#include "pg_trickle/refresh/freshness.hpp"
#include "pg_trickle/scheduler/jobs.hpp"
#include "pg_trickle/scheduler/records.hpp"
#include "pg_trickle/scheduler/scheduler.hpp"

namespace pg_trickle::scheduler {
namespace {

using namespace std::chrono_literals;
using Kind = policy::Schedule::Kind;

// Under a schedule this tight, the first refresh comes soon whatever state the table is in.
constexpr policy::Duration kPrompt = 1s;

policy::Instant fresh_at(const catalog::Definition& definition, const policy::Schedule& schedule) {
  if (schedule.interval <= kPrompt) return present();
  const std::optional<Record> known = find_record({MyDatabaseId, definition.table});
  if (known && known->spec.schedule.kind != Kind::Manual) return known->spec.fresh_at;
  const TimestampTz timestamp = refresh::freshness(definition).data_timestamp;
  return timestamp == 0 ? policy::Instant() : to_instant(timestamp);
}

}  // namespace

std::map<Oid, policy::ScheduleNode> resolve_schedules(const std::vector<catalog::Definition>& definitions) {
  std::map<Oid, policy::ScheduleNode> nodes;
  for (const catalog::Definition& definition : definitions) {
    nodes[definition.table].schedule =
        catalog::read_schedule(definition.suspended ? "manual" : definition.schedule);
  }
  const auto calculated = [](const auto& node) { return node.second.schedule.kind == Kind::Calculated; };
  if (std::ranges::none_of(nodes, calculated)) return nodes;
  for (const catalog::Definition& definition : definitions) {
    nodes[definition.table].upstream = catalog::upstream_tables(definition);
  }
  policy::resolve_calculated(nodes, std::chrono::seconds(pg::settings().default_schedule_seconds));
  return nodes;
}

bool discover_tables() {
  std::map<Oid, policy::TableSpec> specs;
  if (!catalog::store_is_usable()) {
    // Writes are going by uncaptured, which a library that can use the store must not overlook.
    catalog::discard_ledger("states");
  } else {
    const std::vector<catalog::Definition> definitions = catalog::all_definitions();
    const auto nodes = resolve_schedules(definitions);
    for (const catalog::Definition& definition : definitions) {
      const policy::Schedule& schedule = nodes.at(definition.table).schedule;
      specs[definition.table] = {schedule, fresh_at(definition, schedule)};
    }
  }
  store_specs(MyDatabaseId, specs);
  return !specs.empty();
}

}  // namespace pg_trickle::scheduler
