#include "pg_trickle/refresh/costs.hpp"

#include "pg_trickle/pg/lock.hpp"

extern "C" {
#include <optimizer/plancat.h>
}

namespace pg_trickle::refresh {
namespace {

// The share of a source that must change for AUTO to recompute: before a delta has been timed, and
// regardless.
constexpr double kUntimedShare = 0.15;
constexpr double kOverwhelmingShare = 0.35;

// What cold caches can have added to the delta that was timed.
constexpr double kFirstRunMs = 20;

// Where a whole group or input is read, one changed row can cost as much as many.
bool is_worth_timing(const Compiled& compiled, const ChangeSize& size) {
  return size.rows >= (compiled.reads_whole ? 1 : kSmallChange);
}

double rows_timed(const ChangeSize& size) { return static_cast<double>(std::max(size.rows, kSmallChange)); }

double untimed_ms = 0;

}  // namespace

double estimated_rows(capture::SourceId source) {
  double total = 0;
  for (const Oid member : capture::member_tables(source, NoLock)) {
    // Only those that were never counted are worth a lock of their own.
    if (!pg::holds_lock(member, AccessShareLock)) {
      const pg::CatalogRow<FormData_pg_class> known(RELOID, member);
      total += known ? std::max(known->reltuples, 0.0F) : 0;
      if (!known || known->reltuples > 0 || !PG(ConditionalLockRelationOid(member, AccessShareLock)))
        continue;
    }
    const pg::OpenRelation table(member, AccessShareLock);
    BlockNumber pages = 0;
    double rows = 0;
    double all_visible = 0;
    PG(estimate_rel_size(table.get(), nullptr, &pages, &rows, &all_visible));
    // Dead rows of the change itself swell the estimate from pages.
    total += table->rd_rel->reltuples > 0 && table->rd_tableam != nullptr
                 ? std::min<double>(rows, table->rd_rel->reltuples)
                 : std::max(rows, 0.0);
  }
  return std::max(total, 1.0);
}

void ChangeSize::add(capture::SourceId source, int64 changes, const std::function<int64()>& count_visible) {
  rows += changes;
  by_source[source] += changes;
  if (changes < kSmallChange) return;
  const double source_rows = estimated_rows(source);
  if (count_visible && static_cast<double>(changes) >= kUntimedShare * source_rows) changes = count_visible();
  if (changes >= kSmallChange)
    largest_share = std::max(largest_share, static_cast<double>(changes) / source_rows);
}

bool may_choose_recompute(const Compiled& compiled) {
  const catalog::Mode mode = compiled.definition.mode;
  return mode == catalog::Mode::Auto || mode == catalog::Mode::Immediate;
}

std::optional<catalog::Reason> prefer_recompute(const Compiled& compiled, const State& state,
                                                const ChangeSize& size) {
  if (!may_choose_recompute(compiled) || !is_worth_timing(compiled, size)) return std::nullopt;
  const auto cheaper = [](const std::string& detail) {
    return catalog::Reason{catalog::Reason::Cheaper, "", detail};
  };
  const double delta_ms = state.delta_ms_per_row * rows_timed(size);
  if (size.largest_share >= (delta_ms > 0 ? kOverwhelmingShare : kUntimedShare))
    return cheaper(fmt::format("{:.0f}% of a source changed", std::min(size.largest_share, 1.0) * 100));
  if (delta_ms > state.recompute_ms + kFirstRunMs)
    return cheaper(fmt::format("about {:.0f} ms against {:.0f} ms", state.recompute_ms, delta_ms));
  return std::nullopt;
}

double cpu_milliseconds() { return 1000 * pg::Meter::cpu_seconds() - untimed_ms; }

void leave_untimed(const std::function<void()>& planning) {
  const double before = cpu_milliseconds();
  planning();
  untimed_ms += cpu_milliseconds() - before;
}

void learn_recompute_cost(State& state, double milliseconds) {
  state.recompute_ms = milliseconds;
  // One slow delta must not rule deltas out for good.
  constexpr double kForgetting = 0.9;
  state.delta_ms_per_row *= kForgetting;
}

void learn_activity(const Compiled& compiled, State& state, const ChangeSize& size,
                    const std::set<int>& cancelled) {
  for (const auto& [number, columns] : compiled.plan().captured) {
    const capture::SourceId source = compiled.analysis.sources[number];
    const int64 rows = size.by_source.contains(source) ? size.by_source.at(source) : 0;
    state.activity[source].add_refresh(rows > 0 && !cancelled.contains(number), rows);
  }
}

void learn_delta_cost(const Compiled& compiled, State& state, const ChangeSize& size, double milliseconds) {
  if (is_worth_timing(compiled, size)) state.delta_ms_per_row = milliseconds / rows_timed(size);
}

}  // namespace pg_trickle::refresh
