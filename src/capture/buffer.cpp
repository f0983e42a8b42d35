// A source's buffer as a whole: reading it from a frontier, and recycling its segments.
#include "pg_trickle/capture/capture.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/settings.hpp"

namespace pg_trickle::capture {
namespace {

using Visitor = std::function<bool(const SegmentRow&, std::string_view)>;

bool read_after(const Segment& segment, const Frontier& after, Snapshot snapshot, const Visitor& visit) {
  // Whoever saw the sealing transaction saw all of the segment's writers.
  if (segment.state == Segment::Free || (segment.state > 0 && after.sees(segment.state))) return true;
  return read_segment(segment.relid, snapshot, [&](const SegmentRow& row, std::string_view payload) {
    return after.sees(row.transaction, row.command) || visit(row, payload);
  });
}

bool read_after(const Capture& capture, const Frontier& after, Snapshot snapshot, const Visitor& visit) {
  return std::ranges::all_of(
      capture.segments, [&](const Segment& segment) { return read_after(segment, after, snapshot, visit); });
}

bool has_header(Oid segment) {
  const pg::UseSnapshot latest(PG(GetLatestSnapshot()));
  return read_segment(segment, GetActiveSnapshot(),
                      [](const SegmentRow&, std::string_view) { return false; });
}

int64 retired_bytes(const Capture& capture) {
  int64 bytes = 0;
  for (const Segment& segment : capture.segments) {
    if (segment.state != Segment::Active && segment.state != Segment::Free)
      bytes += segment_bytes(segment.relid);
  }
  return bytes;
}

}  // namespace

Pending pending_changes(const Capture& capture, const Frontier& after, Snapshot snapshot) {
  Pending pending;
  const bool whole = read_after(capture, after, snapshot, [&](const SegmentRow& row, std::string_view) {
    pending.rows += std::max(row.changes, 0);
    pending.gap = pending.gap || row.changes == SegmentRow::Gap;
    if (pending.oldest == 0 || row.written < pending.oldest) pending.oldest = row.written;
    return true;
  });
  pending.gap = pending.gap || !whole;
  return pending;
}

bool read_records(const Capture& capture, const Frontier& after, Snapshot snapshot,
                  const std::function<void(std::string_view)>& visit) {
  std::map<int64, StringInfo> unfinished;  // by transaction
  const bool whole =
      read_after(capture, after, snapshot, [&](const SegmentRow& row, std::string_view payload) {
        if (row.changes > 0 && !unfinished.contains(row.transaction)) {
          visit(payload);
          return true;
        }
        StringInfo& record = unfinished[row.transaction];
        if (record == nullptr) record = PG(makeStringInfo());
        PG(appendBinaryStringInfo(record, payload.data(), static_cast<int>(payload.size())));
        if (row.changes <= 0) return true;
        visit({record->data, static_cast<size_t>(record->len)});
        pfree(record->data);
        pfree(record);
        unfinished.erase(row.transaction);
        return true;
      });
  return whole && unfinished.empty();
}

bool buffer_intact(const Capture& capture) {
  return !capture.segments.empty() && std::ranges::all_of(capture.segments, [](const Segment& segment) {
    return segment.state == Segment::Free || has_header(segment.relid);
  });
}

int64 buffer_bytes(const Capture& capture) {
  return retired_bytes(capture) + segment_bytes(capture.active_segment());
}

// A crash empties an unlogged source without a trace; its buffer must show that.
bool wants_unlogged(SourceId source) {
  return pg::settings().change_buffer_durability == pg::Unlogged ||
         std::ranges::any_of(member_tables(source, NoLock), [](Oid table) {
           const pg::CatalogRow<FormData_pg_class> member(RELOID, table);
           return member && member->relpersistence == RELPERSISTENCE_UNLOGGED;
         });
}

void rotate(Capture& capture) {
  const bool unlogged = wants_unlogged(capture.source);
  Oid next = InvalidOid;
  std::erase_if(capture.segments, [&](Segment& segment) {
    if (segment.state == Segment::Active) segment.state = Segment::Retired;
    if (segment.state != Segment::Free || next != InvalidOid) return false;
    if (has_header(segment.relid) &&
        (PG(get_rel_persistence(segment.relid)) == RELPERSISTENCE_UNLOGGED) == unlogged) {
      next = segment.relid;
    } else {
      drop_segment(segment.relid);
    }
    return true;
  });
  capture.segments.push_back(
      {next != InvalidOid ? next : create_segment(capture.source.relid, unlogged), Segment::Active});
  capture.retired_bytes = retired_bytes(capture);
  save(capture);
}

bool needs(const Frontier& frontier, const Segment& segment) {
  const pg::UseSnapshot latest(PG(GetLatestSnapshot()));
  bool unread = false;
  read_after(segment, frontier, GetActiveSnapshot(), [&](const SegmentRow&, std::string_view) {
    unread = true;
    return false;
  });
  return unread;
}

void trim(Capture& capture, const std::vector<Frontier>& readers) {
  bool changed = false;
  bool may_empty = true;
  for (Segment& segment : capture.segments) {
    // A writer that locks the segment from now on finds it retired, and moves on.
    if (segment.state == Segment::Retired && pg::conflicting_transactions(segment.relid, ShareLock).empty()) {
      segment.state = current_transaction();
      changed = true;
    }
    if (segment.state <= 0 || !may_empty) continue;
    may_empty = std::ranges::none_of(readers, [&](const Frontier& reader) { return needs(reader, segment); });
    if (!may_empty || !PG(ConditionalLockRelationOid(segment.relid, AccessExclusiveLock))) continue;
    empty_segment(segment.relid);
    segment.state = Segment::Free;
    changed = true;
  }
  if (!changed) return;
  capture.retired_bytes = retired_bytes(capture);
  save(capture);
}

}  // namespace pg_trickle::capture
