// Keeps each source's capture equal to what its stream tables need, and its buffer small.
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/refresh/commit.hpp"
#include "pg_trickle/refresh/refresh.hpp"

namespace pg_trickle::refresh {
namespace {

using capture::Capture;
using capture::Segment;
using capture::SourceId;

// A segment is retired at this size if that lets it be truncated soon, and else at a share of the ceiling.
constexpr int64 kSmallSegment = int64{256} * 1024;
constexpr int64 kSegmentsPerCeiling = 256;
constexpr double kUrgentShare = 0.5;
constexpr double kAbandonShare = 0.95;

struct Demand {
  capture::Columns columns;
  bool active = false;  // some reader is not paused
  std::vector<State> readers;

  [[nodiscard]] std::vector<capture::Frontier> frontiers() const {
    std::vector<capture::Frontier> held;
    for (const State& reader : readers) {
      if (active && reader.frontier) held.push_back(*reader.frontier);
    }
    return held;
  }
};
using Demands = std::map<SourceId, Demand>;

Demands find_demands() {
  Demands demands;
  for (const State& state : all_states()) {
    const auto definition = catalog::find_definition(state.table);
    if (!definition && pg::try_lock(pg::Lock::Refresh, state.table) &&
        !catalog::find_definition(state.table)) {
      forget(state.table);
    }
    for (const auto& [source, columns] : definition ? state.needs : Needs{}) {
      if (pg::relation_owner(source.relid) == InvalidOid) continue;
      Demand& demand = demands[source];
      demand.columns.insert(columns.begin(), columns.end());
      demand.active = demand.active || !definition->suspended;
      demand.readers.push_back(state);
    }
  }
  return demands;
}

bool captures_too_much(const Capture& capture, const Demand& demand) {
  return demand.readers.empty() || std::ranges::any_of(capture.since, [&](const auto& entry) {
           return !demand.active || (entry.first != 0 && !demand.columns.contains(entry.first));
         });
}

// Anything that discards must look at the readers again once nobody can be joining them.
void discarding(SourceId source, const std::function<void(Capture&, const Demand&)>& discard) {
  if (!pg::try_lock(pg::Lock::Capture, source.relid) || !pg::try_lock(pg::Lock::Retention, source.relid))
    return;
  if (auto capture = capture::find_capture(source)) discard(*capture, find_demands()[source]);
}

void narrow(Capture& capture, const Demand& demand) {
  if (!demand.readers.empty()) {
    std::erase_if(capture.since, [&](const auto& entry) {
      return !demand.active || (entry.first != 0 && !demand.columns.contains(entry.first));
    });
    return capture::save(capture);
  }
  const bool unused = std::ranges::all_of(capture.segments, [](const Segment& segment) {
    return PG(ConditionalLockRelationOid(segment.relid, AccessExclusiveLock));
  });
  capture.since.clear();
  if (!unused) return capture::save(capture);
  capture::forget(capture.source);
  for (const Segment& segment : capture.segments) capture::drop_segment(segment.relid);
}

bool has_retired(const Capture& capture) {
  return std::ranges::any_of(capture.segments, [](const Segment& segment) {
    return segment.state != Segment::Active && segment.state != Segment::Free;
  });
}

bool read_by_all(const Segment& segment, const Demand& demand) {
  return std::ranges::none_of(demand.frontiers(),
                              [&](const auto& frontier) { return capture::needs(frontier, segment); });
}

bool due_for_rotation(const Capture& capture, const Demand& demand) {
  static auto* last_sizes = new std::map<SourceId, int64>;
  const Oid active = capture.active_segment();
  if (!capture::buffer_intact(capture)) return false;
  if ((PG(get_rel_persistence(active)) == RELPERSISTENCE_UNLOGGED) != capture::wants_unlogged(capture.source))
    return true;
  const int64 bytes = capture::segment_bytes(active);
  const bool resting = last_sizes->try_emplace(capture.source, bytes).first->second == bytes;
  (*last_sizes)[capture.source] = bytes;
  if (bytes >= std::max(kSmallSegment, pg::limit_bytes(pg::Component::ChangeBuffer) / kSegmentsPerCeiling))
    return true;
  if (bytes == 0 || has_retired(capture)) return false;
  return bytes >= kSmallSegment || (resting && read_by_all({active, Segment::Active}, demand));
}

bool due_for_trimming(const Capture& capture, const Demand& demand) {
  if (std::ranges::count(capture.segments, Segment::Retired, &Segment::state) > 0) return true;
  const auto oldest =
      std::ranges::find_if(capture.segments, [](const Segment& segment) { return segment.state > 0; });
  return oldest != capture.segments.end() && read_by_all(*oldest, demand);
}

// The readers that hold the oldest rows lose them and will rebuild, so that the others need not.
void abandon_laggards(const Capture& capture, const Demand& demand) {
  const auto oldest =
      std::ranges::find_if(capture.segments, [](const Segment& s) { return s.state != Segment::Free; });
  for (const State& reader : demand.readers) {
    if (!pg::try_lock(pg::Lock::Refresh, reader.table)) continue;
    auto state = find_state(reader.table);
    if (!state || !state->frontier || !capture::needs(*state->frontier, *oldest)) continue;
    state->frontier.reset();
    state->gap =
        fmt::format("the change buffer of {} reached its ceiling", pg::relation_name(capture.source.relid));
    save(*state);
    pg::count_limit_hit(pg::Component::ChangeBuffer);
  }
}

// A refresh that is running attaches for itself, and would have to rebuild twice if we came in between.
void attach_between_refreshes(SourceId source, const Demand& demand) {
  const auto idle = [](const State& reader) { return pg::try_lock(pg::Lock::Refresh, reader.table); };
  if (std::ranges::all_of(demand.readers, idle)) capture::attach(source, demand.columns);
}

// A step that meets a lock is left for the next round.
void run_step(const std::function<void()>& step) {
  try {
    pg::in_transaction([&] {
      const pg::LocalSettings settings;
      settings.set("lock_timeout", "100");
      if (pg::store_schema() != InvalidOid) step();
    });
  } catch (const pg::Error& error) {
    if (!pg::is_lock_failure(error)) throw;
    PG(AbortCurrentTransaction());
  }
}

// Each step is a transaction of its own: writers must have heard of a rotation before its segment is sealed.
void plan_steps(const Capture& capture, const Demand& demand, std::vector<std::function<void()>>& steps) {
  const SourceId source = capture.source;
  const bool rotate = due_for_rotation(capture, demand);
  if (rotate) {
    steps.emplace_back([source] {
      auto current =
          pg::try_lock(pg::Lock::Capture, source.relid) ? capture::find_capture(source) : std::nullopt;
      if (current) capture::rotate(*current);
    });
  }
  if (rotate || due_for_trimming(capture, demand)) {
    steps.emplace_back([source] {
      discarding(source, [](Capture& current, const Demand& now) {
        if (capture::buffer_intact(current)) capture::trim(current, now.frontiers());
      });
    });
  }
}

}  // namespace

void settle_captures() {
  Demands demands = find_demands();
  for (const Capture& capture : capture::all_captures()) {
    if (captures_too_much(capture, demands[capture.source])) discarding(capture.source, narrow);
  }
  // Only a change in the catalogs can leave a trigger unused.
  static uint64 clean_at = 0;
  const uint64 now = pg::catalog_changes();
  if (clean_at != now && capture::drop_stray_triggers()) clean_at = now;
}

std::vector<Oid> upkeep() {
  std::vector<Oid> urgent;
  std::vector<std::function<void()>> steps;
  run_step(settle_captures);
  run_step([&] {
    int64 largest = 0;
    for (const auto& [source, demand] : find_demands()) {
      const auto capture = capture::find_capture(source);
      if (demand.active && (!capture || !capture->has(demand.columns) ||
                            !capture::triggers_in_place(*capture) || !capture::buffer_intact(*capture))) {
        steps.emplace_back([id = source, wanted = demand] { attach_between_refreshes(id, wanted); });
      }
      if (!capture) continue;
      const int64 bytes = capture::buffer_bytes(*capture);
      largest = std::max(largest, bytes);
      const double share =
          static_cast<double>(bytes) / static_cast<double>(pg::limit_bytes(pg::Component::ChangeBuffer));
      for (const State& reader : demand.readers) {
        if (share >= kUrgentShare) urgent.push_back(reader.table);
      }
      if (share >= kAbandonShare)
        steps.emplace_back([full = *capture, held = demand] { abandon_laggards(full, held); });
      plan_steps(*capture, demand, steps);
    }
    pg::report_use(pg::Component::ChangeBuffer, largest);
  });
  std::ranges::for_each(steps, run_step);
  return urgent;
}

}  // namespace pg_trickle::refresh
