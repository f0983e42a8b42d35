// Everything that the monitoring functions say about one stream table.
#include "pg_trickle/api/monitoring/monitoring.hpp"

#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/pg/compat.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/scheduler/scheduler.hpp"

namespace pg_trickle::api {
namespace {

using namespace std::chrono_literals;
using policy::Hold;

constexpr policy::Duration kGrace = 2s;

std::string explain_hold(const TableStatus& table, const scheduler::Activity& activity) {
  const Hold hold = table.record.standing.hold;
  if (table.record.consecutive_errors > 0) return "refreshes are failing; fix the cause in last_error";
  if (table.record.blocked_by_pid != 0) {
    return fmt::format("process {} holds a lock that the refresh needs; end its transaction",
                       table.record.blocked_by_pid);
  }
  if (hold == Hold::CpuShare ||
      (activity.throttle.out_of_cpu && (hold == Hold::Queue || hold == Hold::Running))) {
    return "refreshes have used their share of the CPU; raise pg_trickle.max_refresh_cpu_share";
  }
  switch (hold) {
    case Hold::Load:
      return "deferred because the server is under load; raise pg_trickle.load_shed_threshold";
    case Hold::Queue:
      return "waiting for its turn; raise pg_trickle.max_concurrent_refreshes or max_refresh_workers";
    case Hold::Running:
      return "a refresh is running; pg_stat_activity shows its progress";
    case Hold::Lock:
      return "the last refresh yielded to another session and will be retried";
    case Hold::Deadline:
      return "the last refresh missed its deadline and will be retried with a longer one";
    default:
      return "waiting for its next scheduled refresh";
  }
}

std::string explain_wait(const TableStatus& table) {
  const scheduler::Activity activity = scheduler::current_activity();
  if (!catalog::store_is_usable()) return "nothing is refreshed; see pgtrickle.health_check()";
  if (table.waits_for_capture())
    return table.freshness.capture_wait + "; until that ends, every refresh is a rebuild";
  if (table.definition.suspended) return "paused; call pgtrickle.resume_stream_table()";
  if (!table.target_lag) return "its schedule is manual; call pgtrickle.refresh_stream_table()";
  if (RecoveryInProgress()) return "this is a standby; refreshes run on the primary";
  if (!pg::settings().enabled) return "pg_trickle.enabled is off; turn it on";
  if (activity.pid == 0) return "the scheduler is not running; see pgtrickle.health_check()";
  if (!table.upstream_hold.empty() && table.record.consecutive_errors == 0) return table.upstream_hold;
  return explain_hold(table, activity);
}

bool overdue(policy::Duration behind, policy::Duration target_lag) {
  return behind > target_lag * 2 + kGrace;
}

// A manual table has no refreshes of its own whose failures would be counted. Its readers' skip it if it
// fails.
bool is_left_behind(const catalog::Definition& definition, const refresh::Freshness& freshness,
                    const policy::Schedule& reader) {
  return definition.schedule == "manual" && reader.kind != policy::Schedule::Kind::Cron &&
         std::ranges::any_of(freshness.backlogs,
                             [](const auto& backlog) { return backlog.pending_rows > 0; }) &&
         overdue(policy::Duration(GetCurrentTimestamp() - freshness.data_timestamp), reader.interval);
}

// Names the table furthest upstream, since that is where the cure lies.
std::string find_upstream_hold(const refresh::Freshness& freshness, const policy::Schedule& reader,
                               std::set<Oid>& seen) {
  PG(check_stack_depth());
  for (const Oid table : freshness.late_upstream) {
    const auto definition = seen.insert(table).second ? catalog::find_definition(table) : std::nullopt;
    if (!definition) continue;
    const std::string name = pg::relation_name(table);
    if (definition->suspended)
      return fmt::format("{} is paused; call pgtrickle.resume_stream_table() on it", name);
    const refresh::Freshness upstream = refresh::freshness(*definition);
    if (std::string hold = find_upstream_hold(upstream, reader, seen); !hold.empty()) return hold;
    const auto record = scheduler::find_record({MyDatabaseId, table});
    if (record && record->consecutive_errors > 0)
      return fmt::format("the refreshes of {} are failing; fix the cause in its last_error", name);
    if (is_left_behind(*definition, upstream, reader)) {
      return fmt::format(
          "{} is manual, and fails or has another owner; call pgtrickle.refresh_stream_table() on it", name);
    }
  }
  return "";
}

TableStatus read_status(const catalog::Definition& definition, const policy::Schedule& schedule) {
  TableStatus table;
  table.definition = definition;
  table.name = pg::relation_name(definition.table);
  table.freshness = refresh::freshness(definition);
  table.record = scheduler::find_record({MyDatabaseId, definition.table}).value_or(scheduler::Record());
  if (schedule.kind != policy::Schedule::Kind::Manual) table.target_lag = schedule.interval;
  if (schedule.kind == policy::Schedule::Kind::Calculated) {
    table.target_lag = std::max(schedule.interval, table.record.standing.least_interval);
  }
  if (table.freshness.data_timestamp != 0) {
    table.staleness =
        policy::Duration(std::max<int64>(0, GetCurrentTimestamp() - table.freshness.data_timestamp));
  }
  if (table.target_lag) {
    std::set<Oid> seen;
    table.upstream_hold = find_upstream_hold(table.freshness, {schedule.kind, *table.target_lag, {}}, seen);
  }
  return table;
}

}  // namespace

std::string_view TableStatus::status() const {
  if (definition.suspended) return "SUSPENDED";
  if (record.consecutive_errors >= pg::settings().max_consecutive_errors) return "ERROR";
  return freshness.populated ? "ACTIVE" : "INITIALIZING";
}

std::string TableStatus::stale_reason() const {
  if (freshness.populated && freshness.pending.empty()) return "";
  return fmt::format("{}: {}", freshness.pending.empty() ? "not populated" : freshness.pending,
                     explain_wait(*this));
}

std::string TableStatus::last_error() const {
  if (record.consecutive_errors == 0) return "";
  if (owns(definition.table)) return record.last_error.data();
  return fmt::format("SQLSTATE {}; the owner can read the message", unpack_sql_state(record.last_sqlstate));
}

bool TableStatus::late() const {
  if (!target_lag || !staleness || freshness.pending.empty()) return false;
  // A table that was idle for long, or a cron schedule with uneven gaps, is not late before its time has
  // come.
  const bool on_time = upstream_hold.empty() && record.standing.hold == Hold::None &&
                       scheduler::present() < record.standing.due + kGrace;
  return !on_time && overdue(*staleness, *target_lag);
}

bool may_watch(Oid table) { return owns(table) || PG(has_privs_of_role(GetUserId(), ROLE_PG_MONITOR)); }

bool may_see_status(Oid table) {
  if (may_watch(table)) return true;
  bool gone = false;
  const Oid user = GetUserId();
  const bool whole = PG(pg_class_aclcheck_ext(table, user, ACL_SELECT, &gone)) == ACLCHECK_OK;
  const Oid schema = PG(get_rel_namespace(table));
  return !gone && schema != InvalidOid && PG(pg::compat::may_use_schema(schema, user)) &&
         (whole || PG(pg_attribute_aclcheck_all(table, user, ACL_SELECT, ACLMASK_ANY)) == ACLCHECK_OK);
}

std::vector<TableStatus> watched_tables() {
  const std::vector<catalog::Definition> definitions = catalog::all_definitions();
  const auto nodes = scheduler::resolve_schedules(definitions);
  std::vector<TableStatus> tables;
  for (const catalog::Definition& definition : definitions) {
    pg::check_for_interrupts();
    if (may_see_status(definition.table))
      tables.push_back(read_status(definition, nodes.at(definition.table).schedule));
  }
  std::erase_if(tables, [](const TableStatus& table) { return table.name.empty(); });
  std::ranges::sort(tables, {}, &TableStatus::name);
  return tables;
}

}  // namespace pg_trickle::api
