// Recycling must never truncate an entry that some reader has yet to see. A segment goes round four states,
// and only the holder of the source's Capture lock moves it on.
//
// Active to retired: rotate() names a new segment, and its commit invalidates the old one's relcache entry. A
// writer locks its segment, which takes in pending invalidations, and only then checks that it is still the
// active one (open_segment). It keeps the lock until it ends.
//
// Retired to sealed: trim() runs in a later transaction. Locks are released after invalidations are sent, so
// having the Capture lock, it knows that whoever locks the segment from now on will go elsewhere. If nobody
// has it locked now, its contents are final, and every writer has ended. So a snapshot that sees the sealing
// transaction sees them all.
//
// Sealed to free: trim() truncates once no committed frontier lacks any entry. Frontiers only advance, so a
// refresh that is running needs no more than its table's committed frontier does. One that has none yet holds
// the Retention lock from before its snapshot until it commits, and trim() holds that lock exclusively: the
// newcomer either keeps trim() away, or is among the frontiers, or takes a snapshot that sees every writer.
// That leaves a read on an old snapshot, which takes no lock and checks afterwards, by untouched_since().
#include "pg_trickle/capture/buffer.hpp"

#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/events.hpp"
#include "pg_trickle/capture/intake.hpp"
#include "pg_trickle/capture/own_changes.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/settings.hpp"

namespace pg_trickle::capture {
namespace {

bool lies_behind(const Segment& segment, const Frontier& frontier) {
  return segment.state == Segment::Free || (segment.is_sealed() && frontier.sees(segment.state));
}

// A write must need room nowhere but in its own table's tablespace, and no WAL if that table needs none.
std::set<Storage> wanted_storage(SourceId source) {
  if (source == kIntake) return {kIntakeStorage};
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
    if (segment.is_closed()) bytes += segment_bytes(segment.relid);
  }
  return bytes;
}

bool has_seen(const Frontier& frontier, const Entry& entry) {
  return entry.changes == Entry::Unreadable ? frontier.sees_all(0, entry.transaction)
                                            : frontier.sees(entry.transaction, entry.command);
}

bool is_readable(const Entry& entry) {
  if (entry.changes == Entry::Gap) return entry.record.size() == sizeof(catalog::Gap::Cause);
  return entry.changes == Entry::Event ? entry.record.size() == sizeof(TableEvent) : entry.changes > 0;
}

// Passes on whole entries. A transaction writes the pieces of a record in order and to one segment, but other
// entries can come between them: even its own, which maintenance has moved there.
class PieceJoiner {
 public:
  explicit PieceJoiner(const std::function<void(const Entry&)>& visit) : visit_(visit) {}

  bool take(Entry entry) {
    if (entry.changes != Entry::Continued && entry.offset == 0) return pass_on(entry);
    const std::pair writer(entry.transaction, entry.command);
    std::string& record = unfinished_[writer];
    if (record.size() != entry.offset) return readable_ = false;
    entry.record = record.append(entry.record);
    if (entry.changes == Entry::Continued) return true;
    pass_on(entry);
    unfinished_.erase(writer);
    return readable_;
  }

  [[nodiscard]] bool is_complete() const { return readable_ && unfinished_.empty(); }

 private:
  bool pass_on(const Entry& entry) {
    readable_ = is_readable(entry);
    if (readable_) visit_(entry);
    return readable_;
  }

  const std::function<void(const Entry&)>& visit_;
  std::map<std::pair<int64, CommandId>, std::string> unfinished_;
  bool readable_ = true;
};

}  // namespace

// An entry is judged by its writer and not by its row, which may have been written later, or by a move.
bool read_entries(const Capture& capture, const Frontier& after, Snapshot snapshot,
                  const std::function<void(const Entry&)>& visit) {
  const Visibility now(snapshot);
  const int64 source = capture.source.code();
  const EntryTest is_pending = [&](const Entry& entry) {
    if (entry.changes == Entry::Unreadable) return !has_seen(after, entry);
    return entry.source == source && !after.sees(entry.transaction, entry.command) &&
           now.sees(entry.transaction, entry.command);
  };
  PieceJoiner joiner(visit);
  const EntryTest take = [&](const Entry& entry) { return joiner.take(entry); };
  const IntakeView intake;
  forget_pages_but_of(intake.segments());
  std::vector<std::pair<Oid, Wanted>> segments;
  for (const Oid segment : intake.segments())
    segments.emplace_back(segment, Wanted{is_pending, source, &after});
  // A move may have gone to a segment that is newer than `capture`.
  const auto latest = find_capture(capture.source);
  const auto began = [](const Capture& version) {
    return version.records({}) ? version.since.at(0) : Start{};
  };
  if (!latest || began(*latest) != began(capture)) return false;
  for (const Segment& segment : latest->segments) {
    // A load that stays uncommitted keeps its segments from being sealed.
    if (!lies_behind(segment, after) &&
        !(segment.closed_by > 0 && after.keeps_up_with(now, segment.closed_by)))
      segments.emplace_back(segment.relid, Wanted{is_pending, source});
  }
  if (!std::ranges::all_of(segments, [&](const auto& segment) {
        return read_segment(segment.first, segment.second, take) && joiner.is_complete();
      }))
    return false;
  for (const Entry& entry : unflushed_entries()) {
    if (is_pending(entry)) visit(entry);
  }
  for (const Entry& entry : unfinished_entries()) {
    if (is_pending(entry)) visit(entry);
  }
  return true;
}

bool fits_column(const RecordValue& value, const FormData_pg_attribute& column) {
  if (column.attbyval || value.tag == Tag::Integer) return column.attbyval && value.tag == Tag::Integer;
  if (column.attlen > 0) return column.attlen == std::ssize(value.bytes);
  const std::string_view bytes = value.tag == Tag::Pointer ? value.pointer : value.bytes;
  varlena header{};
  bytes.copy(header.vl_len_, sizeof header.vl_len_);
  if (VARATT_IS_EXTERNAL(&header) && !VARATT_IS_EXTERNAL_ONDISK(&header)) return false;
  return VARATT_IS_EXTERNAL(&header) == (value.tag == Tag::Pointer) && !bytes.empty() &&
         VARSIZE_ANY(&header) == bytes.size();
}

bool buffer_intact(const Capture& capture) {
  return !capture.segments.empty() && std::ranges::all_of(capture.segments, [](const Segment& segment) {
    return segment.state == Segment::Free || has_header(segment.relid);
  });
}

bool is_buffer_locked(const Capture& capture) {
  return std::ranges::any_of(capture.segments, [](const Segment& segment) {
    if (!PG(ConditionalLockRelationOid(segment.relid, AccessShareLock))) return true;
    PG(UnlockRelationOid(segment.relid, AccessShareLock));
    return false;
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
           return segment.is_closed() || wanted.contains(storage_of(segment.relid));
         });
}

void rotate(Capture& capture, bool replace) {
  for (Segment& segment : capture.segments) {
    if (segment.state == Segment::Active) segment.state = Segment::Retired;
  }
  if (!replace) return;
  std::map<Storage, Oid> next;
  for (const Storage storage : wanted_storage(capture.source)) next[storage] = InvalidOid;
  std::erase_if(capture.segments, [&](const Segment& segment) {
    if (segment.state != Segment::Free) return false;
    const auto use = next.find(storage_of(segment.relid));
    if (use != next.end() && use->second != InvalidOid) return false;
    if (use != next.end() && has_header(segment.relid)) {
      use->second = segment.relid;
      return true;
    }
    if (!try_lock_segment(segment.relid)) return false;
    drop_segment(segment.relid);
    return true;
  });
  for (const auto& [storage, segment] : next)
    capture.segments.push_back(
        {segment != InvalidOid ? segment : create_segment(capture.source.relid, storage), Segment::Active});
  capture.retired_bytes = retired_bytes(capture);
}

bool needs(const Frontier& frontier, const Segment& segment) {
  if (lies_behind(segment, frontier)) return false;
  const pg::UseSnapshot latest(PG(GetLatestSnapshot()));
  return !has_no_entry(segment.relid, [&](const Entry& entry) { return !has_seen(frontier, entry); });
}

void trim(Capture& capture, const std::vector<Frontier>& readers) {
  Assert(pg::holds(pg::Lock::Retention, capture.source.relid));
  const std::vector<Segment> before = capture.segments;
  bool may_empty = true;
  for (Segment& segment : capture.segments) {
    if (segment.state == Segment::Retired && !has_writers(segment.relid))
      segment.state = current_transaction();
    if (segment.state == Segment::Retired && segment.closed_by == 0)
      segment.closed_by = current_transaction();
    if (!segment.is_sealed() || !may_empty) continue;
    may_empty = std::ranges::none_of(readers, [&](const Frontier& reader) { return needs(reader, segment); });
    if (!may_empty || !try_lock_segment(segment.relid)) continue;
    // No rollback brings the rows back, so readers with older snapshots must find a trace first.
    save(capture);
    empty_segment(segment.relid);
    segment = {segment.relid, Segment::Free};
  }
  if (capture.segments == before) return;
  capture.retired_bytes = retired_bytes(capture);
  save(capture);
}

}  // namespace pg_trickle::capture
