#include "pg_trickle/capture/append.hpp"

#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/pg/budget.hpp"

namespace pg_trickle::capture {
namespace {

// The subtransaction that marked each segment's gap, so that a full buffer takes one more row from it.
std::map<Oid, TransactionId>& gaps_marked() {
  static auto* marked = new std::map<Oid, TransactionId>;
  return *marked;
}

// Leaves the target's columns alone, since a record may be half made.
Oid follow_rotation(Target& target) {
  const auto capture = find_capture(target.source);
  if (!capture) return InvalidOid;
  target.watch.reset();
  target.retired_bytes = capture->retired_bytes;
  return target.segment = capture->active_segment(target.table);
}

// For the changes of a range of commands. A snapshot may see only the first, and a frontier lack only the
// last.
void write_gap(Relation segment, Entry first, CommandId last, catalog::Gap::Cause cause) {
  TransactionId& marked = *pg::entry([&] { return &gaps_marked()[RelationGetRelid(segment)]; });
  if (marked == GetCurrentTransactionId()) return;
  first.changes = Entry::Gap;
  first.record = {reinterpret_cast<const char*>(&cause), sizeof cause};
  std::array<Entry, 2> ends{first, first};
  ends[1].command = last;
  write_entries(segment, ends);
  // A gap for an earlier command may have been consumed already, and so stands for no later one.
  if (last == GetCurrentCommandId(false)) marked = GetCurrentTransactionId();
}

}  // namespace

[[gnu::hot]] Entry new_entry(SourceId source, int32 changes, std::string_view record) {
  return {static_cast<int64>(GetTopFullTransactionId().value),
          // A procedure's statement can be older than its transaction.
          std::max(GetCurrentStatementStartTimestamp(), GetCurrentTransactionStartTimestamp()), source.code(),
          GetCurrentCommandId(true), changes, record};
}

// Only a retired segment is ever locked against writers, so a refusal means that ours is out of date.
[[gnu::hot]] Relation open_segment(Target& target) {
  // Segment::closed_by relies on a writer having its id before its lock.
  GetTopTransactionId();
  Oid relid = target.segment;
  bool locked = relid != InvalidOid && ConditionalLockRelationOid(relid, RowExclusiveLock);
  while (!locked || !target.is_current()) {
    AcceptInvalidationMessages();
    const Oid active = pg::entry([&] { return follow_rotation(target); });
    if (active == InvalidOid) return nullptr;
    if (active == relid && locked) break;
    if (active == relid) LockRelationOid(relid, RowExclusiveLock);
    locked = active == relid || ConditionalLockRelationOid(active, RowExclusiveLock);
    relid = active;
  }
  return RelationIdGetRelation(relid);
}

[[gnu::hot]] bool append_entries(Target& target, std::span<const Entry> entries) {
  Relation segment = open_segment(target);
  if (segment == nullptr) return true;
  // The last two pages are kept for gap rows.
  int64 bytes = target.retired_bytes + bytes_in_use(segment) + int64{2} * BLCKSZ;
  for (const Entry& entry : entries) bytes += std::ssize(entry.record);
  const bool has_room = bytes <= pg::limit_bytes(pg::Component::ChangeBuffer);
  if (has_room) {
    write_entries(segment, entries);
  } else {
    pg::count_limit_hit(pg::Component::ChangeBuffer);
    write_gap(segment, entries.front(), entries.back().command, catalog::Gap::BufferFull);
  }
  RelationClose(segment);
  return has_room;
}

void append_gap(Target& target, catalog::Gap::Cause cause) {
  Relation segment = open_segment(target);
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
