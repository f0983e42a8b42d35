#include "pg_trickle/maintenance/readers.hpp"

#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/capture/stop.hpp"
#include "pg_trickle/capture/triggers.hpp"
#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::maintenance {
namespace {

using capture::Capture;
using capture::Segment;

// Column 0 stands for the rows themselves.
bool wants(const Readers& readers, int column) {
  return readers.active && (column == 0 || readers.columns.contains(column));
}

bool captures_too_much(const Capture& capture, const ReadersBySource& all_readers) {
  const auto readers = all_readers.find(capture.source);
  return readers == all_readers.end() || !std::ranges::all_of(capture.since, [&](const auto& entry) {
           return wants(readers->second, entry.first);
         });
}

void narrow(Capture& capture, const Readers& readers) {
  // Writers use the buffer until this commit is published. A later round then drops it.
  const bool in_use = capture.records({}) && commit_waits_for_standby();
  capture::release_spare_triggers(capture);
  std::erase_if(capture.since, [&](const auto& entry) { return !wants(readers, entry.first); });
  if (in_use || !readers.states.empty() ||
      !std::ranges::all_of(capture.segments, capture::try_lock_segment, &Segment::relid))
    return capture::save(capture);
  capture::forget(capture.source);
  capture::clear_stops(capture.source);
  for (const Segment& segment : capture.segments) capture::drop_segment(segment.relid);
}

}  // namespace

std::vector<capture::Frontier> Readers::frontiers(const Capture& capture) const {
  std::vector<capture::Frontier> held;
  for (const state::State& reader : states) {
    if (capture.records({}) && reader.frontier) held.push_back(*reader.frontier);
  }
  return held;
}

ReadersBySource find_readers(const std::optional<std::set<capture::SourceId>>& only) {
  ReadersBySource all_readers;
  for (const state::State& state : state::all_states()) {
    if (only &&
        std::ranges::none_of(state.needs, [&](const auto& need) { return only->contains(need.first); }))
      continue;
    const auto definition = catalog::find_definition(state.table);
    if (!definition && pg::try_lock(pg::Lock::Refresh, state.table) &&
        !catalog::find_definition(state.table)) {
      state::forget(state.table);
    }
    for (const auto& [source, columns] : definition ? state.needs : state::Needs{}) {
      if (pg::relation_owner(source.relid) == InvalidOid) continue;
      Readers& readers = all_readers[source];
      readers.columns.insert(columns.begin(), columns.end());
      readers.active = readers.active || !definition->suspended;
      readers.states.push_back(state);
    }
  }
  return all_readers;
}

void unless_busy(capture::SourceId source, const std::function<void(Capture&)>& change) {
  if (!pg::try_lock(pg::Lock::Capture, source.relid)) return;
  auto found =
      source == capture::kIntake ? capture::find_or_new_capture(source) : capture::find_capture(source);
  if (found) change(*found);
}

void without_new_readers(capture::SourceId source,
                         const std::function<void(Capture&, const Readers&)>& discard) {
  unless_busy(source, [&](Capture& capture) {
    if (pg::try_lock(pg::Lock::Retention, source.relid))
      discard(capture, find_readers(std::set{source})[source]);
  });
}

void narrow_captures(const ReadersBySource& all_readers) {
  for (Capture& capture : capture::all_captures()) {
    if (captures_too_much(capture, all_readers) || capture::release_spare_triggers(capture))
      without_new_readers(capture.source, narrow);
  }
  capture::drop_unused_triggers();
}

}  // namespace pg_trickle::maintenance
