#include "pg_trickle/capture/buffer.hpp"

#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/relations.hpp"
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

// A write must need room nowhere but in its own table's tablespace, and no WAL if that table needs none.
std::set<Storage> wanted_storage(SourceId source) {
  const std::vector<Oid> members = member_tables(source, NoLock);
  const bool unlogged = pg::settings().change_buffer_durability == pg::Unlogged ||
                        std::ranges::any_of(members, pg::is_unlogged);
  std::set<Storage> wanted;
  for (const Oid table : members) {
    if (PG(get_rel_relkind(table)) == RELKIND_RELATION)
      wanted.insert({PG(get_rel_tablespace(table)), unlogged});
  }
  if (wanted.empty()) wanted.insert({PG(get_rel_tablespace(source.relid)), unlogged});
  return wanted;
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
  const bool whole =
      read_after(capture, after, snapshot, [&](const SegmentRow& row, std::string_view payload) {
        pending.rows += std::max(row.changes, 0);
        if (row.changes == SegmentRow::Gap && !pending.gap) {
          catalog::Gap::Cause cause{};
          std::memcpy(&cause, payload.data(), sizeof cause);
          pending.gap = catalog::gap_in(capture.source.relid, cause);
        }
        if (pending.oldest == 0 || row.written < pending.oldest) pending.oldest = row.written;
        return true;
      });
  if (!whole) pending.gap = catalog::gap_in(capture.source.relid, catalog::Gap::BufferLost);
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

int64 active_bytes(const Capture& capture) {
  int64 bytes = 0;
  for (const Oid segment : capture.active_segments()) bytes += segment_bytes(segment);
  return bytes;
}

int64 buffer_bytes(const Capture& capture) { return retired_bytes(capture) + active_bytes(capture); }

bool is_well_placed(const Capture& capture) {
  const std::set<Storage> wanted = wanted_storage(capture.source);
  return capture.active_segments().size() == wanted.size() &&
         std::ranges::all_of(capture.segments, [&](const Segment& segment) {
           return (segment.state != Segment::Active && segment.state != Segment::Free) ||
                  wanted.contains(storage_of(segment.relid));
         });
}

void rotate(Capture& capture) {
  std::map<Storage, Oid> next;
  for (const Storage storage : wanted_storage(capture.source)) next[storage] = InvalidOid;
  std::erase_if(capture.segments, [&](Segment& segment) {
    if (segment.state == Segment::Active) segment.state = Segment::Retired;
    if (segment.state != Segment::Free) return false;
    const auto use = next.find(storage_of(segment.relid));
    if (use != next.end() && use->second != InvalidOid) return false;
    if (use != next.end() && has_header(segment.relid)) {
      use->second = segment.relid;
      return true;
    }
    if (!PG(ConditionalLockRelationOid(segment.relid, AccessExclusiveLock))) return false;
    drop_segment(segment.relid);
    return true;
  });
  for (const auto& [storage, segment] : next)
    capture.segments.push_back(
        {segment != InvalidOid ? segment : create_segment(capture.source.relid, storage), Segment::Active});
  capture.retired_bytes = retired_bytes(capture);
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
