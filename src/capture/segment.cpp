#include "pg_trickle/capture/segment.hpp"

#include "pg_trickle/catalog/history.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"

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

Relation try_open(Oid segment) {
  Relation relation = PG(try_relation_open(segment, AccessShareLock));
  if (relation == nullptr || RelationIsPermanent(relation) || !RecoveryInProgress()) return relation;
  PG(relation_close(relation, AccessShareLock));
  return nullptr;
}

}  // namespace

Oid create_segment(Oid source, bool unlogged) {
  const std::string name = fmt::format("buffer_{}_{}", source, catalog::next_serial_number());
  const std::string object = fmt::format("{} pgtrickle_store.{}", kind_of(unlogged), name);
  pg::execute_as_store_owner(fmt::format(
      "CREATE {0} {1} USING heap WITH (autovacuum_enabled = off, vacuum_truncate = off) AS "
      "SELECT 0::bigint AS transaction, now() AS written, 0 AS command, 0 AS changes, ''::bytea AS payload "
      "WITH NO DATA; ALTER {1} ALTER payload SET STORAGE PLAIN{2}",
      unlogged ? "UNLOGGED" : "", object, unlogged ? ", ENABLE ROW LEVEL SECURITY" : ""));
  const Oid segment = pg::store_relation(name);
  // First: pg_dump would repeat a change to a member's privileges, on a segment that no restore creates.
  pg::revoke_all(segment);
  pg::execute_as_store_owner("ALTER EXTENSION pg_trickle ADD " + object);
  write_header(segment);
  return segment;
}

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
  TableScanDesc scan = PG(table_beginscan_strat(relation, snapshot, 0, nullptr, true, false));
  const auto next = [&] { return PG(heap_getnext(scan, ForwardScanDirection)); };
  HeapTuple tuple = next();
  const bool whole = tuple != nullptr && pg::form<SegmentRow>(tuple)->changes == SegmentRow::Header;
  while (whole && (tuple = next()) != nullptr) {
    const char* payload = pg::form<char>(tuple) + sizeof(SegmentRow);
    if (!visit(*pg::form<SegmentRow>(tuple), {VARDATA_ANY(payload), VARSIZE_ANY_EXHDR(payload)})) break;
  }
  PG(table_endscan(scan));
  PG(relation_close(relation, AccessShareLock));
  return whole;
}

}  // namespace pg_trickle::capture
