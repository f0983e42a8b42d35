// health_check() and memory_usage().
#include "pg_trickle/api/ddl/statements.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/api/monitoring/monitoring.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/frozen/definition.hpp"
#include "pg_trickle/frozen/ignored.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/refresh/row_security.hpp"

namespace pg_trickle::api {
namespace {

using namespace std::chrono_literals;
using pg::Component;
using Tables = std::vector<TableStatus>;

// Some troubles last only an instant. They are reported for this long, so that a poll can see them.
constexpr policy::Duration kRecent = 10s;
constexpr size_t kMostNames = 5;

struct Finding {
  std::string_view severity;
  std::string detail;
};

struct Gauge {
  std::string_view name;
  Component component;
  std::string_view at_ceiling;  // empty for a cache, which is meant to fill
};

constexpr std::array<Gauge, 5> kGauges{
    {{"delta_pipeline", Component::DeltaPipeline, "batches are cut short and sorts spill"},
     {"change_buffer", Component::ChangeBuffer, "capture stops and lagging tables are rebuilt"},
     {"invalidation_ring", Component::InvalidationRing, "the scheduler reloads every definition"},
     {"template_plan_cache", Component::TemplatePlanCache, ""},
     {"dag_queue", Component::DagQueue, "due tables wait outside the queue"}}};

bool recent(policy::Instant instant) { return scheduler::present() - instant < kRecent; }

std::string_view severity_of(int64 percent) {
  if (percent >= 100) return "ERROR";
  return percent >= 80 ? "WARN" : "OK";
}

refresh::Backlog largest_buffer(const Tables& tables) {
  refresh::Backlog largest;
  for (const TableStatus& table : tables) {
    for (const refresh::Backlog& backlog : table.freshness.backlogs) {
      if (backlog.buffer_bytes > largest.buffer_bytes) largest = backlog;
    }
  }
  return largest;
}

pg::Usage usage_of(Component component, const Tables& tables) {
  pg::Usage usage = pg::usage(component);
  if (component == Component::ChangeBuffer) usage.used_bytes = largest_buffer(tables).buffer_bytes;
  usage.peak_bytes = std::max(usage.peak_bytes, usage.used_bytes);
  return usage;
}

std::string abridged(const std::vector<std::string>& items) {
  const size_t shown = std::min(items.size(), kMostNames);
  return fmt::format("{}{}", fmt::join(std::span(items).first(shown), "; "),
                     shown < items.size() ? fmt::format("; and {} more", items.size() - shown) : "");
}

Finding scheduler_running() {
  const scheduler::Activity activity = scheduler::current_activity();
  if (!pg::preloaded()) return {"ERROR", "add pg_trickle to shared_preload_libraries and restart the server"};
  if (!catalog::store_is_usable()) {
    const pg::Error cause = catalog::unusable_store_error();
    return {"ERROR", fmt::format("{}, so nothing is refreshed. {}", cause.what(), cause.data()->hint)};
  }
  if (RecoveryInProgress()) return {"OK", "this is a standby; the scheduler starts at promotion"};
  if (activity.pid == 0) {
    return {"ERROR", "the scheduler is not running; see the server log, and check max_worker_processes"};
  }
  if (!pg::settings().enabled) return {"WARN", "pg_trickle.enabled is off; turn it on to resume refreshes"};
  if (recent(activity.housekeeping_failed_at))
    return {"WARN", "housekeeping is failing, so change buffers may grow; the server log says where and why"};
  return {"OK", fmt::format("the scheduler is process {}", activity.pid)};
}

std::vector<std::string> tables_without_definition() {
  std::vector<std::string> names;
  for (const Oid table : tables_awaiting_definition()) {
    if (may_see_status(table)) names.push_back(pg::relation_name(table));
  }
  return names;
}

// A name that the query was given with, and that now belongs to a relation which it does not read.
std::string swapped_source(const catalog::Definition& definition) {
  std::set<Oid> read;
  for (const catalog::ColumnAddress column : catalog::columns_read(definition)) read.insert(column.table);
  for (const auto& name : definition.source_names) {
    const Oid now = PG(get_relname_relid(name.second.c_str(), get_namespace_oid(name.first.c_str(), true)));
    if (now != InvalidOid && now != definition.table && !read.contains(now)) return pg::relation_name(now);
  }
  return "";
}

// Each table for which `trouble` has something to say, with that.
std::vector<std::string> tables_with(const Tables& tables,
                                     const std::function<std::string(const TableStatus&)>& trouble) {
  std::vector<std::string> found;
  for (const TableStatus& table : tables) {
    if (const std::string what = trouble(table); !what.empty())
      found.push_back(fmt::format("{} ({})", table.name, what));
  }
  return found;
}

Finding error_tables(const Tables& tables) {
  std::vector<std::string> parts;
  const auto report = [&](std::string_view advice, const std::vector<std::string>& names) {
    if (!names.empty()) parts.push_back(fmt::format("{}: {}", advice, abridged(names)));
  };
  report("these were restored without their definitions; call create_or_replace_stream_table()",
         tables_without_definition());
  const bool is_error = !parts.empty() || std::ranges::count(tables, "ERROR", &TableStatus::status) > 0;
  report("fix the cause, and these recover by themselves", tables_with(tables, [](const TableStatus& table) {
           return table.definition.suspended ? "" : table.last_error();
         }));
  report(
      "these still read a source that was renamed and replaced; call create_or_replace_stream_table() with a "
      "query that names the one you mean",
      tables_with(tables, [](const TableStatus& table) {
        const std::string source = swapped_source(table.definition);
        return source.empty() ? "" : "not the present " + source;
      }));
  report("pg_trickle generated faulty SQL for these, and recomputes them",
         tables_with(tables, [](const TableStatus& table) {
           return table.freshness.fault.empty() ? "" : "please report its refresh_reason";
         }));
  report(
      "foreign keys to these IMMEDIATE tables are checked against the rows of the last refresh; drop the "
      "keys, "
      "or use another refresh_mode",
      tables_with(tables, [](const TableStatus& table) {
        return table.definition.mode == catalog::Mode::Immediate
                   ? fmt::to_string(fmt::join(foreign_keys_to(table.definition.table), ", "))
                   : "";
      }));
  report(
      "these show all their readers rows that row security protects; enable it on them, and create policies",
      tables_with(tables, [](const TableStatus& table) {
        const Oid source = refresh::exposed_source(table.definition);
        return source == InvalidOid ? "" : "from " + pg::relation_name(source);
      }));
  if (parts.empty()) return {"OK", "no stream table that you may read is failing"};
  return {is_error ? "ERROR" : "WARN", fmt::to_string(fmt::join(parts, ". Also, "))};
}

Finding stale_tables(const Tables& tables) {
  const std::vector<std::string> late = tables_with(tables, [](const TableStatus& table) {
    return table.late() || table.waits_for_capture() ? table.stale_reason() : "";
  });
  if (late.empty()) return {"OK", "every scheduled stream table is on time"};
  return {"WARN", fmt::format("behind schedule: {}", abridged(late))};
}

// Why the table does without deltas and what to do about it; empty if it does not.
std::string why_recomputing(const catalog::Definition& definition) {
  if (definition.mode == catalog::Mode::Full || definition.suspended || citus::combines_partials(definition))
    return "";
  const Oid owner = pg::relation_owner(definition.table);
  for (const Oid source : catalog::tables_read(definition)) {
    const char kind = PG(get_rel_relkind(source));
    bool gone = false;
    if ((kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE) || source < FirstNormalObjectId ||
        PG(pg_class_aclcheck_ext(source, owner, ACL_TRIGGER, &gone)) == ACLCHECK_OK || gone ||
        owner == InvalidOid)
      continue;
    return fmt::format("its owner cannot capture changes; GRANT TRIGGER ON {} TO {}",
                       pg::relation_name(source), pg::role_name(owner));
  }
  constexpr int kInARow = 3;
  const state::State state = state::find_state(definition.table).value_or(state::State{});
  if (state.recomputes_in_a_row < kInARow) return "";
  using catalog::Reason;
  const Reason reason{state.recompute_cause};
  const char* cure = std::ranges::any_of(catalog::tables_read(definition), analyze::is_distributed)
                         ? "see the distribution in explain_st()"
                     : reason.cause == Reason::FalseImmutable ? "mend the function"
                     : reason.cause == Reason::RowSecurity    ? "give it an owner with BYPASSRLS"
                     : reason.cause == Reason::Cheaper        ? "refresh it more often"
                     : reason.is_gap() && reason.cause != Reason::StageFailed
                         ? "keep that from recurring between refreshes"
                         : "change the query to avoid that";
  return fmt::format("{}; {}, or accept it with refresh_mode 'FULL'", last_refresh_reason(definition.table),
                     cure);
}

Finding recomputed_tables(const Tables& tables) {
  const std::vector<std::string> found =
      tables_with(tables, [](const TableStatus& table) { return why_recomputing(table.definition); });
  if (found.empty()) return {"OK", "no stream table is rebuilt or recomputed again and again"};
  return {"WARN", "rebuilt or recomputed at each refresh: " + abridged(found)};
}

// The range quotes data, so only the owner is told it.
std::string ignored_changes(const TableStatus& table) {
  const Oid relid = table.definition.table;
  const frozen::IgnoredChanges ignored =
      table.definition.frozen_where.empty() ? frozen::IgnoredChanges{} : frozen::find_ignored_changes(relid);
  if (ignored.recent == 0) return "";
  std::string count = fmt::format("{} change{}", ignored.recent, ignored.recent == 1 ? "" : "s");
  const std::string rows = owns(relid) ? ignored.rows(relid) : "";
  if (rows.empty()) return count;
  return fmt::format("{}: SELECT pgtrickle.recompute_frozen({}, {})", count, pg::quote_text(table.name),
                     rows.find('$') == std::string::npos ? "$$" + rows + "$$" : pg::quote_text(rows));
}

Finding frozen_rows(const Tables& tables) {
  std::vector<std::string> doubted;
  for (const TableStatus& table : tables) {
    if (const std::string rows = frozen::doubted_rows(table.definition); !rows.empty())
      doubted.push_back(fmt::format("{} where {}", table.name, rows));
  }
  std::vector<std::string> parts;
  if (const std::vector<std::string> late = tables_with(tables, ignored_changes); !late.empty()) {
    parts.push_back(
        "changes to rows that had frozen were ignored; call recompute_frozen() if the source rows of those "
        "are all there, or else accept_frozen(): " +
        abridged(late));
  }
  if (!doubted.empty()) {
    parts.push_back(
        "these rows froze during a gap, and may lack changes; call recompute_frozen() with the "
        "condition if their source rows are all there, or else accept_frozen(): " +
        abridged(doubted));
  }
  if (parts.empty()) return {"OK", "no frozen row is known to lack a change"};
  return {"WARN", fmt::to_string(fmt::join(parts, ". Also, "))};
}

Finding dead_rows(const Tables& tables) {
  std::map<Oid, std::string> causes = why_not_vacuumed(tables);
  const std::vector<std::string> found =
      tables_with(tables, [&](const TableStatus& table) { return causes[table.definition.table]; });
  if (found.empty()) return {"OK", "nothing keeps stream tables or their stages from being vacuumed"};
  return {"WARN", "these or their stages cannot be vacuumed, and grow until you end what is named: " +
                      abridged(found)};
}

Finding immediate_reads(const Tables& tables) {
  const std::vector<std::string> found = tables_with(tables, [](const TableStatus& table) {
    return citus::combines_partials(table.definition) ? "" : why_reads_run_query(table.definition);
  });
  if (found.empty()) return {"OK", "no IMMEDIATE table's reads keep running its query"};
  return {"WARN", "reads keep running the query of: " + abridged(found)};
}

Finding buffer_growth(const Tables& tables) {
  for (const TableStatus& table : tables) {
    for (const refresh::Backlog& backlog : table.freshness.backlogs) {
      if (!backlog.ran_out_of_space) continue;
      return {"ERROR",
              fmt::format("the tablespace of {} ran short of disk space, so its changes were not captured; "
                          "free more than pg_trickle.min_free_space_mb, and refresh {}",
                          pg::relation_name(backlog.source), table.name)};
    }
  }
  const refresh::Backlog largest = largest_buffer(tables);
  const int64 percent = largest.buffer_bytes * 100 / pg::limit_bytes(Component::ChangeBuffer);
  if (severity_of(percent) == "OK") {
    return {"OK", fmt::format("the largest change buffer is at {}% of its ceiling", percent)};
  }
  return {severity_of(percent),
          fmt::format("the change buffer of {} is at {}% of its ceiling; refresh the stream tables that "
                      "change_buffer_sizes() shows behind, or raise pg_trickle.memory_budget_mb",
                      pg::relation_name(largest.source), percent)};
}

Finding scheduler_load() {
  const scheduler::Activity activity = scheduler::current_activity();
  if (recent(activity.no_process_at)) {
    return {"WARN", "no background worker slot is free for a refresh worker; raise max_worker_processes"};
  }
  if (activity.throttle.stretch > 1 && recent(activity.out_of_cpu_at)) {
    return {"WARN",
            "under load, refreshes are held to their CPU share and may be late; "
            "raise pg_trickle.max_refresh_cpu_share"};
  }
  if (activity.throttle.stretch > 1) {
    return {"WARN",
            fmt::format("load pressure is {:.2f}, so refreshes are deferred to up to {:.1f} times their "
                        "interval; raise pg_trickle.load_shed_threshold to defer less",
                        activity.load_pressure, activity.throttle.stretch)};
  }
  if (activity.databases > pg::settings().max_refresh_workers) {
    return {"WARN",
            fmt::format("{} databases take turns with {} workers; raise pg_trickle.max_refresh_workers",
                        activity.databases, pg::settings().max_refresh_workers)};
  }
  return {"OK", fmt::format("load pressure is {:.2f}", activity.load_pressure)};
}

int64 percent_used(Component component, const Tables& tables) {
  const pg::Usage usage = usage_of(component, tables);
  const int64 percent = usage.used_bytes * 100 / pg::limit_bytes(component);
  return recent(scheduler::to_instant(usage.last_hit_at)) ? std::max<int64>(percent, 100) : percent;
}

// Names the component closest to its ceiling, and any other that has reached its own.
Finding memory_budget(const Tables& tables) {
  std::multimap<int64, const Gauge*, std::greater<>> fullest;
  for (const Gauge& gauge : kGauges) {
    if (!gauge.at_ceiling.empty()) fullest.emplace(percent_used(gauge.component, tables), &gauge);
  }
  const std::string_view severity = severity_of(fullest.begin()->first);
  std::vector<std::string> parts;
  for (const auto& [percent, gauge] : fullest) {
    if (!parts.empty() && percent < 100) break;
    parts.push_back(fmt::format("{} is at {}% of its ceiling", gauge->name, percent));
    if (severity != "OK") parts.back() += fmt::format(", at which {}", gauge->at_ceiling);
  }
  if (severity != "OK") parts.emplace_back("raise pg_trickle.memory_budget_mb");
  return {severity, fmt::format("{}", fmt::join(parts, "; "))};
}

}  // namespace

PG_TRICKLE_FUNCTION(health_check) {
  const pg::ResultSet rows(fcinfo);
  const auto on_nodes = citus::check_nodes();
  const auto add = [&](std::string_view name, Finding finding) {
    if (const auto found = on_nodes.find(std::string(name)); found != on_nodes.end()) {
      finding.detail = (finding.severity == "OK" ? "" : finding.detail + "; ") + found->second.detail;
      if (finding.severity != "ERROR") finding.severity = found->second.severity;
    }
    rows.add({pg::text_datum(name), pg::text_datum(finding.severity), pg::text_datum(finding.detail)});
  };
  const Tables tables = watched_tables();
  add("scheduler_running", scheduler_running());
  add("error_tables", error_tables(tables));
  add("stale_tables", stale_tables(tables));
  add("buffer_growth", buffer_growth(tables));
  add("scheduler_load", scheduler_load());
  add("memory_budget", memory_budget(tables));
  add("recomputed_tables", recomputed_tables(tables));
  add("frozen_rows", frozen_rows(tables));
  add("immediate_reads", immediate_reads(tables));
  add("dead_rows", dead_rows(tables));
  if (on_nodes.contains("nodes")) add("nodes", {"OK", ""});
  return 0;
}

PG_TRICKLE_FUNCTION(memory_usage) {
  const pg::ResultSet rows(fcinfo);
  const Tables tables = watched_tables();
  for (const Gauge& gauge : kGauges) {
    const pg::Usage usage = usage_of(gauge.component, tables);
    rows.add({pg::text_datum(gauge.name), Int64GetDatum(usage.used_bytes), Int64GetDatum(usage.peak_bytes),
              Int64GetDatum(pg::limit_bytes(gauge.component)), Int64GetDatum(usage.limit_hits)});
  }
  return 0;
}

}  // namespace pg_trickle::api
