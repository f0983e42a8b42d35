#include "pg_trickle/capture/intake.hpp"

#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/capture/stop.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/lock.hpp"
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

std::vector<Segment> intake_segments() { return find_capture(kIntake).value_or(Capture{}).segments; }

// Packs entries into rows of their sources' buffers. Each keeps its writer's transaction and command.
class Mover {
 public:
  void add(const Entry& entry) {
    auto* copy = static_cast<char*>(PG(MemoryContextAlloc(records_.get(), entry.record.size())));
    std::ranges::copy(entry.record, copy);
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
bool move_entries(Oid segment, const std::function<Retained(const std::set<SourceId>&)>& retained) {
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
  bool readable = true;
  if (!read_segment(segment, note, [&](const Entry&) { return readable = false; }) || !readable) return false;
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
  const bool whole = read_segment(segment, needed, [&](const Entry& entry) {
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
  // Taking the lock brings the news of a rotation.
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

// A segment that comes into use after the first look holds nothing that the caller's snapshot sees.
IntakeView::IntakeView() {
  for (const Segment& segment : intake_segments()) {
    if (segment.state != Segment::Active && segment.state != Segment::Retired) continue;
    PG(LockRelationOid(segment.relid, AccessShareLock));
    locked_.push_back(segment.relid);
  }
  // GetLatestSnapshot() fails in a parallel plan, and this one is as new.
  latest_.emplace(PG(IsInParallelMode() ? GetCatalogSnapshot(InvalidOid) : GetLatestSnapshot()));
  if (locked_.empty()) return;
  const Horizon now(GetActiveSnapshot());
  for (const Segment& segment : intake_segments()) {
    const bool moved = segment.state == Segment::Free || (segment.state > 0 && now.sees(segment.state, 0));
    if (!moved && std::ranges::count(locked_, segment.relid) > 0) unmoved_.push_back(segment.relid);
  }
}

IntakeView::~IntakeView() {
  if (unwinding()) return;
  for (const Oid segment : locked_) UnlockRelationOid(segment, AccessShareLock);
}

void empty_intake(bool keep) {
  auto intake = find_capture(kIntake);
  if (!intake) return;
  bool changed = false;
  std::erase_if(intake->segments, [&](Segment& segment) {
    const bool is_spent = segment.state > 0 || (!keep && segment.state == Segment::Free);
    if (!is_spent || !PG(ConditionalLockRelationOid(segment.relid, AccessExclusiveLock))) return false;
    changed = true;
    const bool reuse = keep && has_header(segment.relid);
    reuse ? empty_segment(segment.relid) : drop_segment(segment.relid);
    segment.state = Segment::Free;
    return !reuse;
  });
  if (changed) intake->segments.empty() ? forget(kIntake) : save(*intake);
}

void drain_intake(const std::function<Retained(const std::set<SourceId>&)>& retained) {
  auto intake = find_capture(kIntake);
  if (!intake) return;
  bool changed = false;
  for (Segment& segment : intake->segments) {
    if (segment.state != Segment::Retired || has_writers(segment.relid)) continue;
    if (!move_entries(segment.relid, retained)) {
      for (const Capture& capture : all_captures()) mark_gap(capture.source, catalog::Gap::BufferLost);
    }
    segment.state = current_transaction();
    changed = true;
  }
  if (changed) save(*intake);
}

}  // namespace pg_trickle::capture
