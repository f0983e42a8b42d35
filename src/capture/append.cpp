#include "pg_trickle/capture/append.hpp"

#include "pg_trickle/capture/position.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/capture/stop.hpp"
#include "pg_trickle/pg/budget.hpp"

namespace pg_trickle::capture {
namespace {

// The subtransaction that marked each segment's gap, so that a full buffer takes one more row from it.
std::map<Oid, TransactionId>& gaps_marked() {
  static auto* marked = new std::map<Oid, TransactionId>;
  return *marked;
}

// Finds the segment that is still active once it is locked, if any. False where that would mean waiting. It
// leaves the target's columns alone, since a record may be half made.
bool follow_rotation(Target& target, Oid& locked) {
  target.watch.reset();
  while (true) {
    PG(AcceptInvalidationMessages());
    std::optional<Capture> capture;
    if (!try_find_capture(target.source, capture)) return false;
    target.segment = capture ? capture->active_segment(target.table) : InvalidOid;
    target.retired_bytes = capture ? capture->retired_bytes : 0;
    if (target.segment == InvalidOid || target.segment == locked) return true;
    if (!PG(ConditionalLockRelationOid(target.segment, kAppendLock))) return false;
    locked = target.segment;
  }
}

// For the changes of a range of commands. A snapshot may see only the first, and a frontier lack only the
// last.
void write_gap(Relation segment, Entry first, CommandId last, catalog::Gap::Cause cause) {
  note_alteration(SourceId::from_code(first.source).relid);
  TransactionId& marked = *pg::entry([&] { return &gaps_marked()[RelationGetRelid(segment)]; });
  if (marked == GetCurrentTransactionId()) return;
  first.changes = Entry::Gap;
  first.record = {reinterpret_cast<const char*>(&cause), sizeof cause};
  std::array<Entry, 2> ends{first, first};
  ends[1].command = last;
  write_entries(segment, ends, GetCurrentTimestamp());
  // A gap for an earlier command may have been consumed already, and so stands for no later one.
  if (last == GetCurrentCommandId(false)) marked = GetCurrentTransactionId();
}

}  // namespace

[[gnu::hot]] Entry new_entry(SourceId source, int32 changes, std::string_view record) {
  return {static_cast<int64>(GetTopFullTransactionId().value),
          time_in_transaction(),
          source.code(),
          GetCurrentCommandId(true),
          changes,
          record};
}

[[gnu::hot]] Relation open_segment(Target& target, int64 bytes) {
  // Segment::closed_by relies on a writer having its id before its lock.
  GetTopTransactionId();
  Oid locked = target.segment != InvalidOid && ConditionalLockRelationOid(target.segment, kAppendLock)
                   ? target.segment
                   : InvalidOid;
  const auto follow = [&] {
    return try_or_stop(target.source, [&] { return follow_rotation(target, locked); });
  };
  if ((locked == InvalidOid || !target.is_current()) && (!pg::entry(follow) || target.segment == InvalidOid))
    return nullptr;
  Relation segment = RelationIdGetRelation(target.segment);
  if (segment == nullptr || claim_space(segment->rd_rel->reltablespace, bytes)) return segment;
  RelationClose(segment);
  pg::entry([&] { stop(target.source, catalog::Gap::DiskFull); });
  return nullptr;
}

[[gnu::hot]] bool append_entries(Target& target, std::span<const Entry> entries) {
  int64 bytes = bytes_needed(entries);
  Relation segment = open_segment(target, bytes);
  if (segment == nullptr) return false;
  // The last two pages are kept for gap rows.
  bytes += target.retired_bytes + bytes_in_use(segment) + int64{2} * BLCKSZ;
  const bool has_room = bytes <= pg::limit_bytes(pg::Component::ChangeBuffer);
  if (has_room) {
    write_entries(segment, entries, GetCurrentTimestamp());
  } else {
    pg::count_limit_hit(pg::Component::ChangeBuffer);
    const auto [first, last] = std::ranges::minmax(entries, {}, &Entry::command);
    write_gap(segment, first, last.command, catalog::Gap::BufferFull);
  }
  RelationClose(segment);
  return has_room;
}

void append_gap(Target& target, catalog::Gap::Cause cause) {
  Relation segment = open_segment(target, BLCKSZ);
  if (segment == nullptr) return;
  const Entry gap = new_entry(target.source, Entry::Gap, {});
  write_gap(segment, gap, gap.command, cause);
  RelationClose(segment);
}

void mark_gap(SourceId source, catalog::Gap::Cause cause) {
  Target target{.source = source, .table = source.relid};
  PG(append_gap(target, cause));
}

void note_buffers_read() { gaps_marked().clear(); }

}  // namespace pg_trickle::capture
