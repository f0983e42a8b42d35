#include "pg_trickle/refresh/freshness.hpp"

#include "pg_trickle/capture/buffer.hpp"
#include "pg_trickle/capture/start.hpp"
#include "pg_trickle/capture/stop.hpp"
#include "pg_trickle/changes/change_source.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/state/dependencies.hpp"
#include "pg_trickle/state/state.hpp"

namespace pg_trickle::refresh {
namespace {

class Assessor {
 public:
  const Freshness& assess(const catalog::Definition& definition) {
    const auto [entry, is_new] = known_.try_emplace(definition.table);
    Freshness& result = entry->second;
    const auto state = is_new ? state::find_state(definition.table) : std::nullopt;
    if (is_new && !state) result.pending = "the first refresh in this cluster";
    if (!state) return result;
    result = {.populated = state->data_timestamp != 0,
              .data_timestamp = now_,
              .fault = state->fault,
              .differential_refreshes = state->differential_refreshes,
              .full_refreshes = state->full_refreshes,
              .rows_changed = state->rows_changed,
              .refresh_seconds = state->refresh_seconds};
    const TimestampTz refreshed = state->data_timestamp;
    auto gap = state->gap ? state->gap
                          : find_changed_dependency(*state, *analyze::dependencies_of(definition.query_view));
    if (!gap && lost_unlogged_rows(*state)) gap = {catalog::Gap::Crash};
    if (gap) behind(result, refreshed, "a rebuild: " + gap->summary());
    if (state->queued_timestamp != 0) behind(result, refreshed, "the rest of a progressive refresh");
    for (const auto& [source, columns] : state->needs)
      assess_source(definition, *state, source, columns, result);
    if (state->always_stale) behind(result, refreshed, "a query whose result can change without a write");
    for (const Oid table : catalog::upstream_tables(definition)) {
      const auto upstream = catalog::find_definition(table);
      if (!upstream || assess(*upstream).pending.empty()) continue;
      result.late_upstream.push_back(table);
      behind(result, known_[table].data_timestamp, "the upstream stream table " + pg::relation_name(table));
    }
    return result;
  }

 private:
  static void behind(Freshness& result, TimestampTz right_as_of, const std::string& what) {
    result.data_timestamp = std::min(result.data_timestamp, right_as_of);
    if (result.pending.empty()) result.pending = what;
  }

  static void assess_source(const catalog::Definition& definition, const state::State& state,
                            capture::SourceId source, const capture::Columns& columns, Freshness& result) {
    Backlog& backlog = result.backlogs.emplace_back(Backlog{source.relid});
    const auto capture = capture::find_capture(source);
    const bool started = capture::is_started(capture, columns);
    capture::Pending pending{.gap = catalog::gap_in(source.relid, catalog::Gap::NotCaptured)};
    if (capture) {
      backlog.buffer_bytes = capture::buffer_bytes(*capture);
      for (const auto& entry : capture->since) {
        const char* name = PG(get_attname(source.relid, static_cast<AttrNumber>(entry.first), true));
        if (name != nullptr) backlog.captured_columns.emplace_back(name);
      }
      if (started && state.frontier && capture->covers(columns, *state.frontier)) {
        const auto partitions =
            analyze::dependencies_of(definition.query_view)->partitions_of(source.relid, source.only);
        pending =
            changes::open_changes({*capture, columns, *state.frontier, state.table, partitions})->pending();
      }
    }
    const auto stopped = started ? std::nullopt : capture::find_stop(source);
    if (stopped) pending.gap = catalog::gap_in(source.relid, *stopped);
    backlog.ran_out_of_space =
        stopped == catalog::Gap::DiskFull || (state.gap && state.gap->cause == catalog::Gap::DiskFull &&
                                              state.gap->object == pg::relation_name(source.relid));
    backlog.pending_rows = pending.rows;
    const std::string name = pg::relation_name(source.relid);
    const std::string blocker =
        started && capture->is_valid(columns) ? "" : capture::find_blocker(source, started);
    if (!blocker.empty()) result.capture_wait = fmt::format("the capture of {} waits for {}", name, blocker);
    if (pending.gap) behind(result, state.data_timestamp, "a rebuild: " + pending.gap->summary());
    // A change counts from the start of its statement, which is before its commit.
    if (pending.rows > 0)
      behind(result, std::max(state.data_timestamp, pending.oldest), "changes to " + name);
  }

  TimestampTz now_ = GetCurrentTimestamp();
  std::map<Oid, Freshness> known_;
};

}  // namespace

Freshness freshness(const catalog::Definition& definition) {
  const pg::UseSnapshot latest(PG(GetLatestSnapshot()));
  return Assessor().assess(definition);
}

}  // namespace pg_trickle::refresh
