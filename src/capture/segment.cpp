#include "pg_trickle/capture/segment.hpp"

#include "pg_trickle/catalog/history.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::capture {
namespace {

constexpr size_t kDataOffset = MAXALIGN(SizeofHeapTupleHeader);

// A logged table would be part of every FOR ALL TABLES publication; a materialized view cannot be unlogged.
const char* kind_of(bool unlogged) { return unlogged ? "TABLE" : "MATERIALIZED VIEW"; }

// Builds the tuple in place: this is the writer's hot path.
[[gnu::hot]] void insert(Relation segment, const SegmentRow& row, std::string_view payload, int options) {
  PGAlignedBlock block;
  std::memset(block.data, 0, kDataOffset);
  auto* header = reinterpret_cast<HeapTupleHeader>(block.data);
  constexpr int kColumns = 5;
  HeapTupleHeaderSetNatts(header, kColumns);
  header->t_hoff = kDataOffset;
  header->t_infomask = HEAP_HASVARWIDTH;
  std::memcpy(block.data + kDataOffset, &row, sizeof row);
  char* bytes = block.data + kDataOffset + sizeof row;
  SET_VARSIZE(bytes, VARHDRSZ + payload.size());
  std::memcpy(bytes + VARHDRSZ, payload.data(), payload.size());
  HeapTupleData tuple{};
  tuple.t_len = kDataOffset + sizeof row + VARHDRSZ + payload.size();
  tuple.t_data = header;
  // Without the free space map, a transaction's rows stand in the order that it wrote them.
  heap_insert(segment, &tuple, row.command, options | HEAP_INSERT_SKIP_FSM | HEAP_INSERT_NO_LOGICAL, nullptr);
}

void write_header(Oid segment) {
  const pg::OpenRelation relation(segment, RowExclusiveLock);
  const std::string padding(kMaxPayload, '\0');
  PG(insert(relation.get(), {0, 0, GetCurrentCommandId(true), SegmentRow::Header}, padding,
            HEAP_INSERT_FROZEN));
}

// A pinned page's rows that `snapshot` sees. A table scan would take predicate locks, on which writers could
// fail.
std::span<HeapTupleData> visible_rows(Relation segment, Buffer buffer, Snapshot snapshot,
                                      std::span<HeapTupleData> rows) {
  size_t count = 0;
  LockBuffer(buffer, BUFFER_LOCK_SHARE);
  Page page = BufferGetPage(buffer);
  for (OffsetNumber offset = FirstOffsetNumber; offset <= PageGetMaxOffsetNumber(page); ++offset) {
    rows[count] = pg::tuple_at(segment, buffer, offset);
    if (rows[count].t_data != nullptr && HeapTupleSatisfiesVisibility(&rows[count], snapshot, buffer))
      ++count;
  }
  LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
  return rows.first(count);
}

Relation try_open(Oid segment) {
  Relation relation = PG(try_relation_open(segment, AccessShareLock));
  if (relation == nullptr || RelationIsPermanent(relation) || !RecoveryInProgress()) return relation;
  PG(relation_close(relation, AccessShareLock));
  return nullptr;
}

}  // namespace

Oid create_segment(Oid source, Storage storage) {
  const std::string name = fmt::format("buffer_{}_{}", source, catalog::next_serial_number());
  const std::string object = fmt::format("{} pgtrickle_store.{}", kind_of(storage.unlogged), name);
  // With statistics, or without row security, pg_read_all_data could see the rows.
  pg::execute_as_store_owner(fmt::format(
      "CREATE {0} {1} WITH (autovacuum_enabled = off, vacuum_truncate = off){2} AS "
      "SELECT 0::bigint AS transaction, now() AS written, 0 AS command, 0 AS changes, ''::bytea AS payload "
      "WITH NO DATA; ALTER {1} ALTER payload SET STORAGE PLAIN, ALTER payload SET STATISTICS 0{3}",
      storage.unlogged ? "UNLOGGED" : "", object, pg::tablespace_clause(storage.tablespace),
      storage.unlogged ? ", ENABLE ROW LEVEL SECURITY" : ""));
  const Oid segment = pg::store_relation(name);
  // First: pg_dump would repeat a change to a member's privileges, on a segment that no restore creates.
  pg::revoke_all(segment);
  pg::execute_as_store_owner("ALTER EXTENSION pg_trickle ADD " + object);
  write_header(segment);
  return segment;
}

Storage storage_of(Oid segment) { return {PG(get_rel_tablespace(segment)), pg::is_unlogged(segment)}; }

void drop_segment(Oid segment) {
  const std::string name = pg::relation_name(segment);
  if (name.empty()) return;
  pg::execute_as_store_owner(fmt::format("ALTER EXTENSION pg_trickle DROP {0} {1}; DROP {0} {1}",
                                         kind_of(PG(get_rel_relkind(segment)) == RELKIND_RELATION), name));
}

void empty_segment(Oid segment) {
  const pg::OpenRelation relation(segment, NoLock);
  PG(RelationTruncate(relation.get(), 1));
}

int64 segment_bytes(Oid segment) {
  Relation relation = try_open(segment);
  if (relation == nullptr) return 0;
  const int64 pages = PG(RelationGetNumberOfBlocks(relation));
  PG(relation_close(relation, AccessShareLock));
  return std::max<int64>(pages - 1, 0) * BLCKSZ;
}

[[gnu::hot]] void append_row(Relation segment, int32 changes, std::string_view payload) {
  insert(segment,
         {static_cast<int64>(GetTopFullTransactionId().value), GetCurrentStatementStartTimestamp(),
          GetCurrentCommandId(true), changes},
         payload, 0);
}

bool read_segment(Oid segment, Snapshot snapshot,
                  const std::function<bool(const SegmentRow&, std::string_view)>& visit) {
  Relation relation = try_open(segment);
  if (relation == nullptr) return false;
  const BlockNumber pages = PG(RelationGetNumberOfBlocks(relation));
  BufferAccessStrategy ring =
      pages > BlockNumber(NBuffers / 4) ? PG(GetAccessStrategy(BAS_BULKREAD)) : nullptr;
  std::array<HeapTupleData, MaxHeapTuplesPerPage + 1> space;
  bool whole = false;
  bool more = true;
  for (BlockNumber page = 0; more && page < pages; ++page) {
    pg::check_for_interrupts();
    const Buffer buffer = PG(ReadBufferExtended(relation, MAIN_FORKNUM, page, RBM_NORMAL, ring));
    for (HeapTupleData& tuple : PG(visible_rows(relation, buffer, snapshot, space))) {
      const SegmentRow& row = *pg::form<SegmentRow>(&tuple);
      const char* payload = pg::form<char>(&tuple) + sizeof row;
      more = whole ? visit(row, {VARDATA_ANY(payload), VARSIZE_ANY_EXHDR(payload)})
                   : (whole = row.changes == SegmentRow::Header);
      if (!more) break;
    }
    ReleaseBuffer(buffer);
  }
  if (ring != nullptr) FreeAccessStrategy(ring);
  PG(relation_close(relation, AccessShareLock));
  return whole;
}

}  // namespace pg_trickle::capture
