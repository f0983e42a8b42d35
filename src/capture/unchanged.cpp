// Finds out from a source's pages whether it changed while nothing captured it.
#include "pg_trickle/capture/start.hpp"

#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::capture {
namespace {

constexpr int kMaxPagesChecked = 2048;

bool nothing_committed_between(Snapshot then, Snapshot now) {
  return then->xmax == now->xmax && then->xcnt == now->xcnt;
}

bool page_looks_the_same(Relation table, BlockNumber number, Snapshot then, Snapshot now) {
  const Buffer buffer = ReadBuffer(table, number);
  LockBuffer(buffer, BUFFER_LOCK_SHARE);
  Page page = BufferGetPage(buffer);
  bool same = true;
  for (OffsetNumber offset = FirstOffsetNumber; same && offset <= PageGetMaxOffsetNumber(page); ++offset) {
    HeapTupleData tuple = pg::tuple_at(table, buffer, offset);
    same = tuple.t_data == nullptr || HeapTupleSatisfiesVisibility(&tuple, then, buffer) ==
                                          HeapTupleSatisfiesVisibility(&tuple, now, buffer);
  }
  UnlockReleaseBuffer(buffer);
  return same;
}

// While `then` is held, nothing that it can see is pruned and no page changed since becomes all-visible.
bool table_looks_the_same(Relation table, Snapshot then, Snapshot now, int& budget) {
  if (table->rd_rel->relkind == RELKIND_PARTITIONED_TABLE) return true;
  if (table->rd_tableam != GetHeapamTableAmRoutine()) return false;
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

bool unchanged_since(const std::set<SourceId>& sources, Snapshot snapshot) {
  Assert(snapshot->regd_count > 0);
  PG(CommandCounterIncrement());
  const pg::UseSnapshot latest(PG(GetLatestSnapshot()));
  int budget = kMaxPagesChecked;
  for (const SourceId source : sources) {
    for (const Oid member : member_tables(source, NoLock)) {
      // Under this lock, TRUNCATE and COPY FREEZE can change a table and leave no trace in its pages.
      if (pg::holds_lock(member, AccessExclusiveLock) || !pg::holds_lock(member, AccessShareLock))
        return false;
      if (!pg::holds_lock(member, RowExclusiveLock, RowExclusiveLock) &&
          nothing_committed_between(snapshot, GetActiveSnapshot()))
        continue;
      const pg::OpenRelation table(member, NoLock);
      if (!PG(table_looks_the_same(table.get(), snapshot, GetActiveSnapshot(), budget))) return false;
    }
  }
  return true;
}

}  // namespace pg_trickle::capture
