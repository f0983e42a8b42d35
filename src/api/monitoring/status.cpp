// The monitoring functions that list facts. health.cpp judges them.
#include "pg_trickle/api/monitoring/monitoring.hpp"
#include "pg_trickle/api/monitoring/sizes.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/frozen/ignored.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/progress.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::api {
namespace {

using pg::text_datum;
using pg::Value;

Value interval_or_null(std::optional<policy::Duration> duration) {
  if (!duration) return std::nullopt;
  auto* interval = static_cast<Interval*>(PG(palloc0(sizeof(Interval))));
  interval->time = duration->count();
  return IntervalPGetDatum(interval);
}

Value seconds_or_null(std::optional<policy::Duration> duration) {
  return duration ? Float8GetDatum(policy::in_seconds(*duration)) : Value();
}

Value timestamp_or_null(TimestampTz timestamp) {
  return timestamp != 0 ? TimestampTzGetDatum(timestamp) : Value();
}

Value bytes_or_null(std::optional<int64> bytes) { return bytes ? Int64GetDatum(*bytes) : Value(); }

Value next_refresh_at(const TableStatus& table) {
  const policy::Instant due = table.record.standing.due;
  return table.target_lag && due != policy::Instant() ? timestamp_or_null(scheduler::to_timestamp(due))
                                                      : Value();
}

Datum text_array(const std::vector<std::string>& texts) {
  std::vector<Datum> elements(texts.size());
  std::ranges::transform(texts, elements.begin(), text_datum);
  return PointerGetDatum(PG(
      construct_array(elements.data(), static_cast<int>(elements.size()), TEXTOID, -1, false, TYPALIGN_INT)));
}

// Prints each stream table that nothing reads, above what it reads.
class DependencyTree {
 public:
  explicit DependencyTree(FunctionCallInfo fcinfo) : rows_(fcinfo), tables_(watched_tables()) {
    std::erase_if(tables_, [](const TableStatus& table) { return !may_watch(table.definition.table); });
    for (const TableStatus& table : tables_) {
      nodes_[table.definition.table] = {&table, catalog::tables_read(table.definition)};
    }
  }

  void print() {
    std::set<Oid> read;
    for (const auto& [relid, node] : nodes_) read.insert(node.inputs.begin(), node.inputs.end());
    for (const TableStatus& table : tables_) {
      if (!read.contains(table.definition.table)) print(table.definition.table, "", "", 0);
    }
  }

 private:
  struct Node {
    const TableStatus* table;
    std::vector<Oid> inputs;
  };

  void print(Oid relid, const std::string& prefix, const std::string& indent, int depth) {
    PG(check_stack_depth());
    const std::string name = pg::relation_name(relid);
    const auto found = nodes_.find(relid);
    const TableStatus* table = found != nodes_.end() ? found->second.table : nullptr;
    rows_.add({text_datum(prefix + name), text_datum(name),
               text_datum(table != nullptr ? "stream_table" : "source_table"), Int32GetDatum(depth),
               table != nullptr ? text_datum(table->status()) : Value(),
               table != nullptr ? text_datum(catalog::mode_name(table->definition.mode)) : Value()});
    // Expanding a table once keeps a chain of diamonds from growing exponentially.
    if (table == nullptr || !expanded_.insert(relid).second) return;
    for (const Oid input : found->second.inputs) {
      const bool last = input == found->second.inputs.back();
      print(input, indent + (last ? "`- " : "|- "), indent + (last ? "   " : "|  "), depth + 1);
    }
  }

  pg::ResultSet rows_;
  std::vector<TableStatus> tables_;
  std::map<Oid, Node> nodes_;
  std::set<Oid> expanded_;
};

}  // namespace

PG_TRICKLE_FUNCTION(pgt_status) {
  const pg::ResultSet rows(fcinfo);
  for (const TableStatus& table : watched_tables()) {
    const int blocker = table.record.blocked_by_pid;
    rows.add({text_datum(table.name), text_datum(table.status()),
              text_datum(catalog::mode_name(table.definition.mode)), BoolGetDatum(table.freshness.populated),
              Int32GetDatum(table.record.consecutive_errors), text_datum(table.definition.schedule),
              timestamp_or_null(table.freshness.data_timestamp), interval_or_null(table.staleness),
              pg::text_or_null(table.stale_reason()), blocker != 0 ? Int32GetDatum(blocker) : Value(),
              next_refresh_at(table), pg::text_or_null(table.last_error())});
  }
  citus::add_rows(fcinfo, citus::Listing::Status);
  return 0;
}

PG_TRICKLE_FUNCTION(stream_table_stats) {
  const pg::ResultSet rows(fcinfo);
  for (const TableStatus& table : watched_tables()) {
    const refresh::Freshness& freshness = table.freshness;
    int64 pending_rows = 0;
    for (const refresh::Backlog& backlog : freshness.backlogs) pending_rows += backlog.pending_rows;
    rows.add({ObjectIdGetDatum(table.definition.table), text_datum(table.name), text_datum(table.status()),
              seconds_or_null(table.staleness), seconds_or_null(table.target_lag),
              Int64GetDatum(pending_rows), Int32GetDatum(table.record.consecutive_errors),
              Int64GetDatum(freshness.differential_refreshes), Int64GetDatum(freshness.full_refreshes),
              Int64GetDatum(table.record.failed_refreshes), Int64GetDatum(freshness.rows_changed),
              Float8GetDatum(freshness.refresh_seconds)});
  }
  citus::add_rows(fcinfo, citus::Listing::Statistics);
  return 0;
}

PG_TRICKLE_FUNCTION(stream_table_sizes) {
  const pg::ResultSet rows(fcinfo);
  for (const catalog::Definition& definition : catalog::all_definitions()) {
    if (!may_see_status(definition.table)) continue;
    std::optional<int64> stages = 0;
    for (const Oid stage : refresh::stage_tables(definition)) {
      const auto bytes = bytes_on_disk(stage);
      stages = stages && bytes ? std::optional(*stages + *bytes) : std::nullopt;
    }
    rows.add({ObjectIdGetDatum(definition.table), bytes_or_null(bytes_on_disk(definition.table)),
              bytes_or_null(stages)});
  }
  citus::add_rows(fcinfo, citus::Listing::Sizes);
  return 0;
}

PG_TRICKLE_FUNCTION(stream_table_bills) {
  const pg::ResultSet rows(fcinfo);
  for (const catalog::Definition& definition : catalog::all_definitions()) {
    if (!may_see_status(definition.table)) continue;
    const pg::Bill bill = state::find_state(definition.table).value_or(state::State{}).bill;
    rows.add({ObjectIdGetDatum(definition.table), Float8GetDatum(bill.cpu_seconds),
              Int64GetDatum(bill.wal_bytes), Int64GetDatum(bill.rows_read),
              Int64GetDatum(frozen::find_ignored_changes(definition.table).total)});
  }
  citus::add_rows(fcinfo, citus::Listing::Bills);
  return 0;
}

PG_TRICKLE_FUNCTION(stream_table_definitions) {
  const pg::ResultSet rows(fcinfo);
  for (const TableStatus& table : watched_tables()) {
    const catalog::Definition& definition = table.definition;
    const Value frozen_where = pg::text_or_null(definition.frozen_where);
    rows.add({ObjectIdGetDatum(definition.table), ObjectIdGetDatum(definition.query_view),
              text_datum(definition.schedule), text_datum(catalog::mode_name(definition.mode)),
              text_datum(definition.progressive ? "progressive" : "atomic"), frozen_where,
              text_datum(table.status()), BoolGetDatum(table.freshness.populated),
              timestamp_or_null(table.freshness.data_timestamp),
              timestamp_or_null(last_refresh_at(definition.table)),
              Int32GetDatum(table.record.consecutive_errors), BoolGetDatum(definition.rewrite)});
  }
  citus::add_rows(fcinfo, citus::Listing::Definitions);
  return 0;
}

PG_TRICKLE_FUNCTION(defining_query) {
  const auto definition = catalog::find_definition_to_print(PG_GETARG_OID(0));
  if (!definition) PG_RETURN_NULL();
  return text_datum(pg::select_latest(
      fmt::format("SELECT pg_catalog.pg_get_viewdef({}::pg_catalog.oid)", definition->query_view))[0][0]);
}

PG_TRICKLE_FUNCTION(refresh_progress) {
  static constexpr std::array kPhases{"create", "refresh", "rebuild"};
  const pg::ResultSet rows(fcinfo);
  for (const refresh::ProgressReport& report : refresh::progress_reports()) {
    // The catalogs may not show the table yet.
    if (!PG(has_privs_of_role(GetUserId(), report.owner)) && !may_see_status(report.table)) continue;
    rows.add({Int32GetDatum(report.pid), text_datum(report.name.data()), text_datum(kPhases.at(report.phase)),
              Int32GetDatum(report.stage), Int32GetDatum(report.stages), Int64GetDatum(report.rows_done),
              TimestampTzGetDatum(report.started_at)});
  }
  return 0;
}

PG_TRICKLE_FUNCTION(scheduler_status) {
  const scheduler::Activity activity = scheduler::current_activity();
  const bool running = activity.pid != 0;
  const policy::Duration cpu(running ? scheduler::shared().refresh_cpu_microseconds.load() : 0);
  pg::ResultSet(fcinfo).add(
      {Float8GetDatum(activity.load_pressure), BoolGetDatum(activity.throttle.stretch > 1),
       Int64GetDatum(activity.deferred_refreshes), Int32GetDatum(activity.running_refreshes),
       Int32GetDatum(activity.queued_refreshes),
       Int64GetDatum(running ? scheduler::shared().lock_yields.load() : 0), seconds_or_null(cpu),
       Float8GetDatum(activity.cpu_share)});
  return 0;
}

PG_TRICKLE_FUNCTION(change_buffer_sizes) {
  const pg::ResultSet rows(fcinfo);
  for (const TableStatus& table : watched_tables()) {
    if (!may_watch(table.definition.table)) continue;
    for (const refresh::Backlog& backlog : table.freshness.backlogs) {
      rows.add({text_datum(table.name), text_datum(pg::relation_name(backlog.source)),
                Int64GetDatum(backlog.pending_rows), Int64GetDatum(backlog.buffer_bytes),
                text_array(backlog.captured_columns)});
    }
  }
  return 0;
}

PG_TRICKLE_FUNCTION(dependency_tree) {
  DependencyTree(fcinfo).print();
  return 0;
}

}  // namespace pg_trickle::api
