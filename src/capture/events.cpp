#include "pg_trickle/capture/events.hpp"

#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/buffer.hpp"

namespace pg_trickle::capture {
namespace {

void append_event(Target& target, const TableEvent& event) {
  const Entry entry =
      new_entry(target.source, Entry::Event, {reinterpret_cast<const char*>(&event), sizeof event});
  append_entries(target, {&entry, 1});
}

}  // namespace

void append_truncation(Target& target) {
  if (get_rel_relkind(target.source.relid) != RELKIND_PARTITIONED_TABLE)
    return append_gap(target, catalog::Gap::SourceTruncated);
  if (get_rel_relkind(target.table) != RELKIND_PARTITIONED_TABLE)
    append_event(target, {TableEvent::Replaced, target.table});
}

void mark_event(SourceId source, const TableEvent& event) {
  Target target{.source = source, .table = event.table};
  PG(append_event(target, event));
}

TableEvent event_in(const Entry& entry) {
  TableEvent event{};
  std::memcpy(&event, entry.record.data(), sizeof event);
  return event;
}

std::vector<TableEvent> pending_events(const Capture& capture, const Frontier& after) {
  std::vector<TableEvent> events;
  read_entries(capture, after, GetActiveSnapshot(), [&](const Entry& entry) {
    if (entry.changes == Entry::Event) events.push_back(event_in(entry));
  });
  return events;
}

bool only_moved(const std::vector<TableEvent>& events, Oid table, Oid from_file, Oid to_file) {
  for (size_t steps = 0; from_file != to_file; ++steps) {
    const auto move = std::ranges::find_if(events, [&](const TableEvent& event) {
      return event.kind == TableEvent::Moved && event.table == table && event.from_file == from_file;
    });
    if (move == events.end() || steps == events.size()) return false;
    from_file = move->to_file;
  }
  return true;
}

}  // namespace pg_trickle::capture
