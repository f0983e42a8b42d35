// Starting to capture. Writers must be locked out for that, so it is done last and never waits long.
#include "pg_trickle/capture/capture.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/pg/lock.hpp"

namespace pg_trickle::capture {
namespace {

constexpr int kPatienceMs = 50;
// About 10 ms of reading.
constexpr int kMaxPagesChecked = 2048;

// Queueing behind a long transaction would stall every other writer, so first see the present ones out.
bool writers_are_brief(const std::vector<Oid>& tables) {
  std::vector<VirtualTransactionId> writers;
  for (const Oid table : tables) {
    const auto vacuums = pg::conflicting_transactions(table, ShareUpdateExclusiveLock);
    for (const VirtualTransactionId& holder : pg::conflicting_transactions(table, ShareLock)) {
      const auto same = [&](const VirtualTransactionId& other) {
        return VirtualTransactionIdEquals(holder, other);
      };
      if (std::ranges::none_of(vacuums, same)) writers.push_back(holder);
    }
  }
  for (int waited = 0; waited < kPatienceMs; ++waited) {
    std::erase_if(writers, [](VirtualTransactionId writer) { return PG(VirtualXactLock(writer, false)); });
    if (writers.empty()) return true;
    pg_usleep(1000);
  }
  return false;
}

void attach_locked(SourceId source, const Columns& columns) {
  pg::lock(pg::Lock::Capture, source.relid);
  Capture capture = find_capture(source).value_or(Capture{source});
  const bool buffered = buffer_intact(capture);
  const bool triggered = buffered && triggers_in_place(capture);
  if (triggered && capture.has(columns)) return;
  // Creating the segment takes a while, and writers can run meanwhile.
  const Oid fresh = buffered ? InvalidOid : create_segment(source.relid, wants_unlogged(source));
  if (member_tables(source, ShareRowExclusiveLock).empty()) return drop_segment(fresh);
  if (!buffered) {
    for (const Segment& segment : capture.segments) drop_segment(segment.relid);
    capture = {.source = source, .segments = {{fresh, Segment::Active}}};
  }
  if (!triggered || !triggers_in_place(capture)) {
    capture.since.clear();
    place_triggers(capture);
  }
  capture.since.emplace(0, current_transaction());
  for (const int column : columns) capture.since.emplace(column, current_transaction());
  save(capture);
  // Writers may remember a capture that the registry has lost.
  PG(CacheInvalidateRelcacheByRelid(source.relid));
}

bool nothing_committed_between(Snapshot then, Snapshot now) {
  return then->xmax == now->xmax && then->xcnt == now->xcnt;
}

bool page_looks_the_same(Relation table, BlockNumber number, Snapshot then, Snapshot now) {
  const Buffer buffer = ReadBuffer(table, number);
  LockBuffer(buffer, BUFFER_LOCK_SHARE);
  Page page = BufferGetPage(buffer);
  bool same = true;
  for (OffsetNumber offset = FirstOffsetNumber; same && offset <= PageGetMaxOffsetNumber(page); ++offset) {
    ItemId item = PageGetItemId(page, offset);
    if (!ItemIdIsNormal(item)) continue;
    HeapTupleData tuple{ItemIdGetLength(item),
                        {},
                        RelationGetRelid(table),
                        reinterpret_cast<HeapTupleHeader>(PageGetItem(page, item))};
    ItemPointerSet(&tuple.t_self, number, offset);
    same = HeapTupleSatisfiesVisibility(&tuple, then, buffer) ==
           HeapTupleSatisfiesVisibility(&tuple, now, buffer);
  }
  UnlockReleaseBuffer(buffer);
  return same;
}

// While `then` is held, nothing that it can see is pruned and no page changed since becomes all-visible.
bool table_looks_the_same(Relation table, Snapshot then, Snapshot now, int& budget) {
  if (table->rd_rel->relam != HEAP_TABLE_AM_OID) return table->rd_rel->relkind == RELKIND_PARTITIONED_TABLE;
  Buffer map = InvalidBuffer;
  bool same = true;
  const BlockNumber pages = RelationGetNumberOfBlocks(table);
  for (BlockNumber page = 0; same && page < pages; ++page) {
    same = VM_ALL_VISIBLE(table, page, &map) || (--budget > 0 && page_looks_the_same(table, page, then, now));
  }
  if (map != InvalidBuffer) ReleaseBuffer(map);
  return same;
}

}  // namespace

bool attach(SourceId source, const Columns& columns) {
  if (!writers_are_brief(member_tables(source, NoLock))) return false;
  try {
    pg::in_subtransaction([&] {
      const pg::LocalSettings settings;
      settings.set("lock_timeout", std::to_string(2 * kPatienceMs));
      // Autovacuum is cancelled only once this has passed, and it makes us the one to lose a deadlock.
      settings.set("deadlock_timeout", "10");
      attach_locked(source, columns);
    });
  } catch (const pg::Error& error) {
    if (!pg::is_lock_failure(error)) throw;
    return false;
  }
  return true;
}

bool unchanged_since(SourceId source, Snapshot snapshot, bool maybe_written_by_us) {
  const pg::UseSnapshot latest(PG(GetLatestSnapshot()));
  if (!maybe_written_by_us && nothing_committed_between(snapshot, GetActiveSnapshot())) return true;
  int budget = kMaxPagesChecked;
  return std::ranges::all_of(member_tables(source, AccessShareLock), [&](Oid member) {
    const pg::OpenRelation table(member, NoLock);
    return PG(table_looks_the_same(table.get(), snapshot, GetActiveSnapshot(), budget));
  });
}

}  // namespace pg_trickle::capture
