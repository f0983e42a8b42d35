#include "pg_trickle/refresh/demand.hpp"

#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/capture/triggers.hpp"
#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::refresh {
namespace {

using capture::Capture;
using capture::Segment;

// Column 0 stands for the rows themselves.
bool wants(const Demand& demand, int column) {
  return demand.active && (column == 0 || demand.columns.contains(column));
}

bool captures_too_much(const Capture& capture, const Demands& demands) {
  const auto demand = demands.find(capture.source);
  return demand == demands.end() || !std::ranges::all_of(capture.since, [&](const auto& entry) {
           return wants(demand->second, entry.first);
         });
}

void narrow(Capture& capture, const Demand& demand) {
  std::erase_if(capture.since, [&](const auto& entry) { return !wants(demand, entry.first); });
  const auto unused = [](const Segment& segment) {
    return PG(ConditionalLockRelationOid(segment.relid, AccessExclusiveLock));
  };
  if (!demand.readers.empty() || !std::ranges::all_of(capture.segments, unused))
    return capture::save(capture);
  capture::forget(capture.source);
  for (const Segment& segment : capture.segments) capture::drop_segment(segment.relid);
}

}  // namespace

std::vector<capture::Frontier> Demand::frontiers(const Capture& capture) const {
  std::vector<capture::Frontier> held;
  for (const State& reader : readers) {
    if (capture.records({}) && reader.frontier) held.push_back(*reader.frontier);
  }
  return held;
}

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

void discarding(capture::SourceId source, const std::function<void(Capture&, const Demand&)>& discard) {
  if (!pg::try_lock(pg::Lock::Capture, source.relid) || !pg::try_lock(pg::Lock::Retention, source.relid))
    return;
  if (auto capture = capture::find_capture(source)) discard(*capture, find_demands()[source]);
}

void settle_captures(const Demands& demands) {
  for (const Capture& capture : capture::all_captures()) {
    if (captures_too_much(capture, demands)) discarding(capture.source, narrow);
  }
  // Only a change in the catalogs can leave a trigger unused.
  static uint64 clean_at = 0;
  const uint64 now = pg::catalog_changes();
  if (clean_at != now && capture::drop_stray_triggers()) clean_at = now;
}

}  // namespace pg_trickle::refresh
