#include "pg_trickle/refresh/freshness.hpp"

#include "pg_trickle/capture/buffer.hpp"
#include "pg_trickle/capture/start.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/refresh/assess.hpp"

namespace pg_trickle::refresh {
namespace {

// Each table is assessed once, however many paths lead to it.
class FreshnessOfChain {
 public:
  const Freshness& of(const catalog::Definition& definition) {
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
    const Assessment assessment = assess(definition, *state);
    if (assessment.gap) behind(result, refreshed, "a rebuild: " + assessment.gap->summary());
    if (state->queued_timestamp != 0) behind(result, refreshed, "the rest of a progressive refresh");
    for (const auto& [id, source] : assessment.sources) add_backlog(*state, id, source, result);
    if (state->always_stale) behind(result, refreshed, "a query whose result can change without a write");
    for (const Oid table : catalog::upstream_tables(definition)) {
      const auto upstream = catalog::find_definition(table);
      if (!upstream || of(*upstream).pending.empty()) continue;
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

  static void add_backlog(const State& state, capture::SourceId id, const Assessment::Source& source,
                          Freshness& result) {
    const std::string name = pg::relation_name(id.relid);
    const catalog::Gap disk_full{catalog::Gap::DiskFull, name};
    Backlog& backlog = result.backlogs.emplace_back(Backlog{id.relid, source.pending.rows});
    backlog.ran_out_of_space = source.pending.gap == disk_full || state.gap == disk_full;
    if (source.capture) {
      backlog.buffer_bytes = capture::buffer_bytes(*source.capture);
      for (const auto& entry : source.capture->since) {
        const char* column = PG(get_attname(id.relid, static_cast<AttrNumber>(entry.first), true));
        if (column != nullptr) backlog.captured_columns.emplace_back(column);
      }
    }
    const std::string blocker = source.is_valid ? "" : capture::find_blocker(id, source.is_started);
    if (!blocker.empty()) result.capture_wait = fmt::format("the capture of {} waits for {}", name, blocker);
    // A change counts from the start of its statement, which is before its commit.
    if (source.pending.rows > 0)
      behind(result, std::max(state.data_timestamp, source.pending.oldest), "changes to " + name);
  }

  TimestampTz now_ = GetCurrentTimestamp();
  std::map<Oid, Freshness> known_;
};

}  // namespace

Freshness freshness(const catalog::Definition& definition) {
  const pg::UseSnapshot latest(PG(GetLatestSnapshot()));
  return FreshnessOfChain().of(definition);
}

}  // namespace pg_trickle::refresh
