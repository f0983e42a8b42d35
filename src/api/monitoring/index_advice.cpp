// Index advice, by what a stream table's refreshes have seen of its sources, or before that the server.
#include <bit>

#include "pg_trickle/api/monitoring/monitoring.hpp"
#include "pg_trickle/delta/advice.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/costs.hpp"

extern "C" {
#include <catalog/pg_statistic.h>
}

namespace pg_trickle::api {
namespace {

constexpr int kEnoughRefreshes = 10;
// Inserts prove nothing, since they may have been the first load.
constexpr double kEnoughUpdates = 1000;
// Each has to be planned.
constexpr size_t kMostOtherTables = 32;

std::map<int, double> distinct_values(capture::SourceId source, const capture::Columns& columns,
                                      double rows) {
  const bool inherited = capture::member_tables(source, NoLock).size() > 1;
  std::map<int, double> counts;
  for (const int attnum : columns) {
    HeapTuple row = PG(SearchSysCache3(STATRELATTINH, ObjectIdGetDatum(source.relid),
                                       Int16GetDatum(static_cast<int16>(attnum)), BoolGetDatum(inherited)));
    if (row == nullptr) continue;
    const double distinct = pg::form<FormData_pg_statistic>(row)->stadistinct;
    ReleaseSysCache(row);
    if (distinct != 0) counts[attnum] = std::max(distinct > 0 ? distinct : -distinct * rows, 1.0);
  }
  return counts;
}

bool reads_only_keys(const delta::Source& source, const capture::Columns& columns) {
  return std::ranges::all_of(columns, [&](int attnum) {
    return std::ranges::any_of(
        source.unique_keys, [&](const std::vector<int>& key) { return std::ranges::count(key, attnum) > 0; });
  });
}

double rows_where(const refresh::Compiled& compiled, int source, const std::string& condition) {
  const refresh::AsOwner owner(compiled.definition);
  const std::string& table = compiled.plan().query.sources[source].table;
  return pg::estimate(fmt::format("SELECT FROM {} WHERE {}", table, condition)).rows;
}

delta::Workload workload_of(const refresh::Compiled& compiled) {
  state::State state = state::find_state(compiled.definition.table).value_or(state::State{});
  delta::Workload workload{.rows_where = [&compiled](int source, const std::string& condition) {
    return rows_where(compiled, source, condition);
  }};
  if (state.needs == compiled.needs && !state.activity.empty())
    workload.refreshes = static_cast<int>(state.activity.begin()->second.refreshes);
  if (workload.refreshes >= kEnoughRefreshes) workload.evidence = delta::Workload::Refreshes;
  double updates_and_deletes = 0;
  for (const auto& [number, columns] : compiled.plan().captured) {
    const capture::SourceId source = compiled.analysis.sources[number];
    const SourceWrites writes(source);
    updates_and_deletes += writes.updates + writes.deletes;
    delta::Traffic& traffic = workload.sources[number];
    traffic.rows = refresh::estimated_rows(source);
    traffic.distinct = distinct_values(source, columns, traffic.rows);
    traffic.changes = writes.inserts + writes.deletes +
                      (reads_only_keys(compiled.plan().query.sources[number], columns) ? 0 : writes.updates);
    traffic.changed_rows = traffic.changes;
    traffic.index_entries = writes.inserts + writes.updates - writes.in_place;
    traffic.updates_in_place = writes.in_place;
    if (workload.evidence != delta::Workload::Refreshes) continue;
    const state::Activity& seen = state.activity[source];
    const double in_place = writes.in_place / std::max(writes.inserts + writes.updates + writes.deletes, 1.0);
    traffic.changes = std::popcount(static_cast<uint64>(seen.changed_in));
    traffic.changed_rows = static_cast<double>(seen.rows) * traffic.changes / workload.refreshes;
    traffic.index_entries = static_cast<double>(seen.rows) * (1 - in_place);
    traffic.updates_in_place = static_cast<double>(seen.rows) * in_place;
  }
  if (workload.evidence == delta::Workload::None && updates_and_deletes >= kEnoughUpdates)
    workload.evidence = delta::Workload::ServerCounts;
  return workload;
}

// Replaces each index with a longer one that is advised for another of the owner's stream tables.
void share_indexes(const refresh::Compiled& compiled, std::vector<delta::Advice>& own) {
  const auto source_of = [](const refresh::Compiled& table, const delta::Advice& advice) {
    return table.analysis.sources[advice.source];
  };
  const auto take_from = [&](const refresh::Compiled& other) {
    for (const delta::Advice& theirs : delta::indexes_to_create(other.plan(), workload_of(other))) {
      for (delta::Advice& advice : own) {
        if (source_of(compiled, advice) != source_of(other, theirs) ||
            !delta::is_prefix(advice.index, theirs.index))
          continue;
        advice.index = theirs.index;
        advice.reason += fmt::format(" With its further columns it also serves {}.",
                                     pg::relation_name(other.definition.table));
      }
    }
  };
  size_t asked = 0;
  for (const state::State& state : state::all_states()) {
    const auto is_read = [&](const delta::Advice& advice) {
      return state.needs.contains(source_of(compiled, advice));
    };
    if (state.table == compiled.definition.table || std::ranges::none_of(own, is_read) ||
        pg::relation_owner(state.table) != compiled.owner)
      continue;
    if (++asked > kMostOtherTables) return;
    // Another table's trouble is for its own refresh to report.
    pg::succeeds([&] {
      if (const auto definition = catalog::find_definition(state.table))
        take_from(*refresh::compile(*definition));
    });
  }
}

}  // namespace

SourceWrites::SourceWrites(capture::SourceId source) {
  for (const Oid table : capture::member_tables(source, NoLock)) {
    const auto count = [&](PGFunction counter) {
      return static_cast<double>(DatumGetInt64(PG(DirectFunctionCall1(counter, ObjectIdGetDatum(table)))));
    };
    // A load is analysed once, and a table that goes on growing again and again. If no analysis came after
    // any of the inserts, they are all the load: its counts can arrive late, and a small table gets none.
    const double all = count(pg_stat_get_tuples_inserted);
    const double recent = count(pg_stat_get_mod_since_analyze);
    const double changes = count(pg_stat_get_tuples_updated) + count(pg_stat_get_tuples_deleted);
    if (count(pg_stat_get_autoanalyze_count) > 2) {
      inserts += all;
    } else if (recent < all + changes) {
      inserts += std::min(all, recent);
    }
    updates += count(pg_stat_get_tuples_updated);
    in_place += count(pg_stat_get_tuples_hot_updated);
    deletes += count(pg_stat_get_tuples_deleted);
  }
}

IndexAdvice index_advice(const refresh::Compiled& compiled, AdviceFor whom) {
  IndexAdvice result;
  if (compiled.plan().source_lookups.empty()) return result;
  const delta::Workload workload = workload_of(compiled);
  std::vector<delta::Advice> missing = delta::indexes_to_create(compiled.plan(), workload);
  if (whom == AdviceFor::OwnersTables && !missing.empty()) share_indexes(compiled, missing);
  for (const delta::Advice& advice : missing) {
    const std::string table = pg::relation_name(compiled.analysis.sources[advice.source].relid);
    result.reasons[fmt::format("CREATE INDEX ON {} {};", table, advice.index.name)] = advice.reason;
  }
  for (const delta::Advice& advice : delta::indexes_not_needed(compiled.plan(), workload))
    result.not_needed.push_back(
        fmt::format("{}: {} Drop it if nothing else needs it.", advice.index.name, advice.reason));
  return result;
}

}  // namespace pg_trickle::api
