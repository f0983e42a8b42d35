// A reader must find each pending entry exactly once, while maintenance may be moving it.
//
// Writers and rotation work as for any buffer (buffer.cpp), so a retired segment that nobody has locked is
// final. One transaction, the drain, then copies the entries that some frontier lacks to their sources'
// buffers, and seals the segment. To any snapshot, either the copies exist and the segment is sealed, or
// neither is so. Only a later transaction truncates it, under an exclusive lock.
//
// The reader's own snapshot may be older than the drain, and the segment gone. So it locks the segments that
// are not sealed, and then takes a new snapshot (IntakeView). If that sees a segment's seal, it sees the
// copies, and skips the segment. If not, it sees no copy, and the segment cannot have been truncated before
// the lock, nor after it. A segment that became active after the reader looked has only writers that its own
// snapshot does not see. The new snapshot only says where entries are: whether one is pending is judged by
// its writer, which a copy keeps.
#include "pg_trickle/capture/intake.hpp"

#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/capture/stop.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::capture {
namespace {

// A move never meets a ceiling, so a segment of the intake is a small part of one, and a source whose buffer
// is half full stays out.
constexpr int64 kIntakesPerCeiling = 16;
// What is gathered for all sources before it is written.
constexpr size_t kMoveBytes = size_t{1} << 20;

struct ActiveIntake {
  std::optional<pg::Watch> watch;
  Oid segment = InvalidOid;
} active_intake;

// False where that would mean waiting.
bool find_active_intake() {
  pg::Watch watch;
  watch.relation(pg::store_relation("captures"));
  std::optional<Capture> intake;
  if (!try_find_capture(kIntake, intake)) return false;
  active_intake.segment = intake ? intake->active_segment(InvalidOid) : InvalidOid;
  watch.relation(active_intake.segment);
  active_intake.watch = std::move(watch);
  return true;
}

// Packs entries into rows of their sources' buffers. Each keeps its writer's transaction and command.
class Mover {
 public:
  void add(const Entry& entry) {
    auto* copy = static_cast<char*>(PG(MemoryContextAlloc(records_.get(), entry.record.size())));
    entry.record.copy(copy, entry.record.size());
    waiting_[entry.source].emplace_back(entry).record = {copy, entry.record.size()};
    bytes_ += sizeof entry + entry.record.size();
    if (bytes_ >= kMoveBytes) flush();
  }

  void flush() {
    for (const auto& group : std::exchange(waiting_, {})) {
      const SourceId source = SourceId::from_code(group.first);
      Target target{.source = source, .table = source.relid};
      Relation segment = PG(open_segment(target, bytes_needed(group.second)));
      if (segment == nullptr) continue;
      PG(write_entries(segment, group.second, std::nullopt));
      RelationClose(segment);
    }
    records_.reset();
    bytes_ = 0;
  }

 private:
  pg::Arena records_;
  std::map<int64, std::vector<Entry>> waiting_;
  size_t bytes_ = 0;
};

// False if the segment has lost rows.
bool move_entries(Oid segment, FindRetained retained) {
  const pg::UseSnapshot latest(PG(GetLatestSnapshot()));
  // Of each source, the range of its writers.
  std::map<int64, std::pair<int64, int64>> writers;
  const auto note = [&](const Entry& entry) {
    if (entry.changes == Entry::Unreadable) return true;
    auto& [oldest, newest] = writers.try_emplace(entry.source, entry.transaction, 0).first->second;
    oldest = std::min(oldest, entry.transaction);
    newest = std::max(newest, entry.transaction);
    return false;
  };
  if (!has_no_entry(segment, note)) return false;
  std::set<SourceId> sources;
  for (const auto& range : writers) sources.insert(SourceId::from_code(range.first));
  const Retained frontiers = retained(sources);
  const auto is_behind = [&](int64 source, const auto& sees) {
    const auto readers = frontiers.find(SourceId::from_code(source));
    return readers == frontiers.end() || !std::ranges::all_of(readers->second, sees);
  };
  std::erase_if(writers, [&](const auto& range) {
    return !is_behind(range.first, [&](const Frontier& reader) {
      return reader.sees_all(range.second.first, range.second.second);
    });
  });
  if (writers.empty()) return true;
  Mover mover;
  const auto needed = [&](const Entry& entry) {
    return writers.contains(entry.source) && is_behind(entry.source, [&](const Frontier& reader) {
             return reader.sees(entry.transaction, entry.command);
           });
  };
  const bool whole = read_segment(segment, {needed}, [&](const Entry& entry) {
    mover.add(entry);
    return true;
  });
  mover.flush();
  return whole;
}

}  // namespace

[[gnu::hot]] bool may_use_intake(const Target& target) {
  return target.beside_intake && (target.retired_bytes == 0 ||
                                  target.retired_bytes < pg::limit_bytes(pg::Component::ChangeBuffer) / 2);
}

[[gnu::hot]] bool append_to_intake(std::span<const Entry> entries) {
  // Taking the lock takes in the invalidation of a rotation.
  for (bool locked = false; !locked || !active_intake.watch->is_current(); locked = true) {
    if ((!active_intake.watch || !active_intake.watch->is_current()) && !pg::entry(find_active_intake))
      return false;
    if (active_intake.segment == InvalidOid ||
        !ConditionalLockRelationOid(active_intake.segment, kAppendLock))
      return false;
  }
  Relation segment = RelationIdGetRelation(active_intake.segment);
  if (segment == nullptr) return false;
  const bool has_room =
      bytes_in_use(segment) < pg::limit_bytes(pg::Component::ChangeBuffer) / kIntakesPerCeiling &&
      claim_space(segment->rd_rel->reltablespace, bytes_needed(entries));
  if (has_room) write_entries(segment, entries, GetCurrentTimestamp());
  RelationClose(segment);
  return has_room;
}

IntakeView::IntakeView() {
  std::set<Oid> locked;
  for (const Segment& segment : find_or_new_capture(kIntake).segments) {
    if (segment.state != Segment::Active && segment.state != Segment::Retired) continue;
    locks_.take(segment.relid);
    locked.insert(segment.relid);
  }
  latest_.emplace(pg::latest_snapshot());
  if (locked.empty()) return;
  const Visibility now(GetActiveSnapshot());
  for (const Segment& segment : find_or_new_capture(kIntake).segments) {
    const bool moved = segment.state == Segment::Free || (segment.is_sealed() && now.sees(segment.state, 0));
    if (!moved && locked.contains(segment.relid)) unmoved_.push_back(segment.relid);
  }
}

void empty_intake(Capture& intake, bool keep) {
  const std::vector<Segment> before = intake.segments;
  std::erase_if(intake.segments, [&](Segment& segment) {
    const bool is_spent = segment.is_sealed() || (!keep && segment.state == Segment::Free);
    if (!is_spent || !try_lock_segment(segment.relid)) return false;
    const bool reuse = keep && has_header(segment.relid);
    reuse ? empty_segment(segment.relid) : drop_segment(segment.relid);
    segment.state = Segment::Free;
    return !reuse;
  });
  if (intake.segments != before) intake.segments.empty() ? forget(kIntake) : save(intake);
}

void drain_intake(Capture& intake, FindRetained retained) {
  Assert(pg::holds(pg::Lock::Capture, kIntake.relid));
  const std::vector<Segment> before = intake.segments;
  for (Segment& segment : intake.segments) {
    if (segment.state != Segment::Retired || has_writers(segment.relid)) continue;
    if (!move_entries(segment.relid, retained)) {
      for (const Capture& capture : all_captures()) mark_gap(capture.source, catalog::Gap::BufferLost);
    }
    segment.state = current_transaction();
  }
  if (intake.segments != before) save(intake);
}

}  // namespace pg_trickle::capture
