#include "pg_trickle/capture/segment.hpp"

#include "decoded_pages.hpp"
#include "pg_trickle/capture/position.hpp"
#include "pg_trickle/catalog/history.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::capture {
namespace {

constexpr std::string_view kSegmentPrefix = "buffer_";
#ifdef USE_ASSERT_CHECKING
constexpr bool kServerAsserts = true;
#else
constexpr bool kServerAsserts = false;
#endif

constexpr size_t kDataOffset = MAXALIGN(SizeofHeapTupleHeader);

// A logged table would be part of every FOR ALL TABLES publication; a materialized view cannot be unlogged.
const char* kind_of(bool unlogged) { return unlogged ? "TABLE" : "MATERIALIZED VIEW"; }

// A row of one bytea, built in place: this is the writer's hot path.
class RowBuilder {
 public:
  char* payload() { return block_.data + kDataOffset + VARHDRSZ; }

  [[gnu::hot]] void insert(Relation segment, const char* end, int options) {
    const size_t length = end - payload();
    const bool is_short = length + VARHDRSZ_SHORT <= VARATT_SHORT_MAX;
    char* value = block_.data + kDataOffset;
    if (is_short) {
      std::memmove(value + VARHDRSZ_SHORT, payload(), length);
      SET_VARSIZE_SHORT(value, length + VARHDRSZ_SHORT);
    } else {
      SET_VARSIZE(value, length + VARHDRSZ);
    }
    std::memset(block_.data, 0, kDataOffset);
    HeapTupleData tuple{};
    tuple.t_len = kDataOffset + VARSIZE_ANY(value);
    tuple.t_data = reinterpret_cast<HeapTupleHeader>(block_.data);
    HeapTupleHeaderSetNatts(tuple.t_data, 1);
    tuple.t_data->t_hoff = kDataOffset;
    tuple.t_data->t_infomask = HEAP_HASVARWIDTH;
    // The server asserts a snapshot wherever there is a TOAST table. A commit has none, and these rows
    // never use that table, so only a server that checks is made to pay for one.
    if (kServerAsserts) PushActiveSnapshot(GetLatestSnapshot());
    // Without the free space map, a transaction's rows stand in the order that it wrote them.
    heap_insert(segment, &tuple, GetCurrentCommandId(true),
                options | HEAP_INSERT_SKIP_FSM | HEAP_INSERT_NO_LOGICAL, nullptr);
    if (kServerAsserts) PopActiveSnapshot();
  }

 private:
  PGAlignedBlock block_;
};

// No entry begins with this.
constexpr char kHeaderByte = '\xff';

void write_header(Oid segment) {
  const pg::OpenRelation relation(segment, RowExclusiveLock);
  RowBuilder row;
  PG(row.insert(relation.get(), std::fill_n(row.payload(), kMaxPayload, kHeaderByte), HEAP_INSERT_FROZEN));
}

std::string_view payload_of(HeapTupleData& tuple) {
  const char* value = pg::form<char>(&tuple);
  if (HeapTupleHasNulls(&tuple) || VARATT_IS_EXTERNAL(value) || VARATT_IS_COMPRESSED(value) ||
      tuple.t_data->t_hoff + VARSIZE_ANY(value) > tuple.t_len)
    malformed();
  return {VARDATA_ANY(value), VARSIZE_ANY_EXHDR(value)};
}

bool is_visible(HeapTupleData& tuple, Buffer buffer) {
  SnapshotData snapshot = *GetActiveSnapshot();
  // A row can be written some commands after its entries.
  snapshot.curcid = InvalidCommandId;
  return HeapTupleSatisfiesVisibility(&tuple, &snapshot, buffer);
}

// Nobody but a superuser deletes from a segment.
bool is_header(HeapTupleData& tuple) {
  return tuple.t_len > kMaxPayload &&
         reinterpret_cast<const char*>(tuple.t_data)[tuple.t_len - 1] == kHeaderByte &&
         HeapTupleHeaderGetRawXmax(tuple.t_data) == InvalidTransactionId;
}

// False if the row is malformed.
template <class Visit>
bool decode_row(HeapTupleData& tuple, const Visit& visit) {
  return well_formed([&] {
    EntryCodec codec;
    for (ByteReader rest(payload_of(tuple)); !rest.at_end();) visit(codec.take(rest));
  });
}

DecodedPages& decoded_pages() {
  static auto* pages = new DecodedPages;
  return *pages;
}

// Finds the wanted entries of a page that is pinned and locked. A table scan would take predicate locks, on
// which writers could fail.
struct PageSearch {
  Relation segment;
  Buffer buffer;
  int64 recent;
  const Wanted& wanted;
  std::vector<Entry>& found;

  // False if it is the first, and lacks the header.
  [[nodiscard]] bool run(bool is_last) const {
    const bool is_first = BufferGetBlockNumber(buffer) == 0;
    // Writers are still filling the last.
    if (const DecodedPage* page =
            wanted.unseen_by != nullptr && !is_first && !is_last ? decoded() : nullptr) {
      find_among(*page);
      return true;
    }
    for (OffsetNumber offset = FirstOffsetNumber; offset <= last_row(); ++offset) {
      HeapTupleData tuple = pg::tuple_at(segment, buffer, offset);
      if (tuple.t_data == nullptr) continue;
      if (is_first) return is_header(tuple);
      const size_t before = found.size();
      find_in_row(tuple);
      if (found.size() > before && !is_visible(tuple, buffer)) found.resize(before);
    }
    return !is_first;
  }

 private:
  [[nodiscard]] OffsetNumber last_row() const { return PageGetMaxOffsetNumber(BufferGetPage(buffer)); }
  [[nodiscard]] int64 writer_of(const HeapTupleData& tuple) const {
    return widen(HeapTupleHeaderGetRawXmin(tuple.t_data), recent);
  }

  void find_in_row(HeapTupleData& tuple) const {
    const int64 writer = writer_of(tuple);
    if (wanted.unseen_by != nullptr && wanted.unseen_by->sees(writer)) return;
    const bool readable = decode_row(tuple, [&](const Entry& entry) {
      if (entry.source == wanted.source.value_or(entry.source) && wanted.test(entry)) found.push_back(entry);
    });
    if (readable) return;
    const Entry lost{.transaction = writer, .changes = Entry::Unreadable};
    if (wanted.test(lost)) found.push_back(lost);
  }

  // Null where it is better, or necessary, to go row by row.
  [[nodiscard]] const DecodedPage* decoded() const {
    DecodedPage page{BufferGetLSNAtomic(buffer)};
    if (page.version == InvalidXLogRecPtr || !RelationNeedsWAL(segment) || last_row() == 0) return nullptr;
    const BlockNumber number = BufferGetBlockNumber(buffer);
    if (const DecodedPage* known = decoded_pages().find(RelationGetRelid(segment), number, page.version))
      return known;
    const HeapTupleData newest = pg::tuple_at(segment, buffer, last_row());
    if (!decoded_pages().has_room() || newest.t_data == nullptr || wanted.unseen_by->sees(writer_of(newest)))
      return nullptr;
    for (OffsetNumber offset = FirstOffsetNumber; offset <= last_row(); ++offset) {
      HeapTupleData tuple = pg::tuple_at(segment, buffer, offset);
      if (tuple.t_data == nullptr) continue;
      page.oldest_writer = std::min(page.oldest_writer, writer_of(tuple));
      page.newest_writer = std::max(page.newest_writer, writer_of(tuple));
      const bool readable = decode_row(tuple, [&](Entry entry) {
        const std::string_view record = std::exchange(entry.record, {});
        page.places.push_back({entry, offset, static_cast<uint16>(record.data() - BufferGetPage(buffer)),
                               static_cast<uint16>(record.size())});
      });
      if (!readable) return nullptr;
    }
    return decoded_pages().add(RelationGetRelid(segment), number, std::move(page));
  }

  void find_among(const DecodedPage& page) const {
    if (wanted.unseen_by->sees_all(page.oldest_writer, page.newest_writer)) return;
    const int64 source = wanted.source.value_or(0);
    OffsetNumber row = InvalidOffsetNumber;
    bool visible = false;
    for (auto place = std::ranges::lower_bound(page.places, source, {}, &DecodedPage::Place::source);
         place != page.places.end() && place->source() == source; ++place) {
      Entry entry = place->entry;
      entry.record = {BufferGetPage(buffer) + place->start, place->length};
      if (!wanted.test(entry)) continue;
      if (std::exchange(row, place->row) != place->row) {
        HeapTupleData tuple = pg::tuple_at(segment, buffer, row);
        visible = is_visible(tuple, buffer);
      }
      if (visible) found.push_back(entry);
    }
  }
};

Relation try_open(Oid segment) {
  Relation relation = PG(try_relation_open(segment, AccessShareLock));
  if (relation == nullptr || RelationIsPermanent(relation) || !RecoveryInProgress()) return relation;
  PG(relation_close(relation, AccessShareLock));
  return nullptr;
}

// InvalidBuffer for a page that the server rejects, as for its checksum. Only one that must come from disk
// can be.
Buffer pin_page(Relation segment, BlockNumber page, BufferAccessStrategy ring) {
  const auto read = [&] { return PG(ReadBufferExtended(segment, MAIN_FORKNUM, page, RBM_NORMAL, ring)); };
  const Buffer cached = PG(PrefetchBuffer(segment, MAIN_FORKNUM, page)).recent_buffer;
  if (BufferIsValid(cached) && PG(pg::compat::pin_if_cached(segment, page, cached))) return cached;
  if (IsInParallelMode()) return read();
  try {
    pg::in_subtransaction([&] { ReleaseBuffer(read()); });
  } catch (const pg::Error& error) {
    if (error.sqlstate() == ERRCODE_DATA_CORRUPTED) return InvalidBuffer;
    throw;
  }
  return read();
}

bool read_pages(Oid segment, BlockNumber most, const Wanted& wanted, const EntryTest& visit) {
  Relation relation = try_open(segment);
  if (relation == nullptr) return false;
  const BlockNumber pages = std::min(most, PG(RelationGetNumberOfBlocks(relation)));
  BufferAccessStrategy ring =
      pages > BlockNumber(NBuffers / 4) ? PG(GetAccessStrategy(BAS_BULKREAD)) : nullptr;
  const int64 recent = pages > 1 ? with_epoch(TransactionXmin) : 0;
  std::vector<Entry> found;
  bool whole = false;
  bool more = true;
  for (BlockNumber page = 0; more && page < pages; ++page) {
    pg::check_for_interrupts();
    const Buffer buffer = pin_page(relation, page, ring);
    whole = BufferIsValid(buffer);
    if (!whole) break;
    found.clear();
    const PageSearch search{relation, buffer, recent, wanted, found};
    PG(LockBuffer(buffer, BUFFER_LOCK_SHARE));
    whole = PG(search.run(page + 1 == pages));
    PG(LockBuffer(buffer, BUFFER_LOCK_UNLOCK));
    more = whole && std::ranges::all_of(found, std::cref(visit));
    ReleaseBuffer(buffer);
  }
  if (ring != nullptr) FreeAccessStrategy(ring);
  PG(relation_close(relation, AccessShareLock));
  return whole;
}

}  // namespace

bool has_writers(Oid segment) { return !pg::conflicting_transactions(segment, ExclusiveLock).empty(); }

bool is_segment_name(std::string_view name) {
  return name.starts_with(kSegmentPrefix) &&
         name.find_first_not_of("0123456789_", kSegmentPrefix.size()) == std::string_view::npos;
}

Oid create_segment(Oid source, Storage storage) {
  const std::string name = fmt::format("{}{}_{}", kSegmentPrefix, source, catalog::next_serial_number());
  const std::string object = fmt::format("{} pgtrickle_store.{}", kind_of(storage.unlogged), name);
  // With statistics, or without row security, pg_read_all_data could see the rows.
  pg::execute_as_store_owner(fmt::format(
      "CREATE {0} {1} WITH (autovacuum_enabled = off, vacuum_truncate = off){2} AS "
      "SELECT ''::bytea AS payload "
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

bool try_lock_segment(Oid segment) { return PG(ConditionalLockRelationOid(segment, AccessExclusiveLock)); }

// A crash must not undo the asynchronous commit that made the rows needless. Every release of the server
// flushes WAL before it truncates a relation with a visibility map, which the frozen header row gives it.
void empty_segment(Oid segment) {
  Assert(pg::holds_lock(segment, AccessExclusiveLock));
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

[[gnu::hot]] void write_entries(Relation segment, std::span<const Entry> entries,
                                std::optional<TimestampTz> written) {
  Assert(CheckRelationLockedByMe(segment, kAppendLock, true));
  RowBuilder row;
  EntryCodec codec;
  char* end = row.payload();
  const auto put = [&](const Entry& entry) {
    if (end - row.payload() + entry.record.size() > kMaxRecord) {
      row.insert(segment, std::exchange(end, row.payload()), 0);
      codec = {};
    }
    end = codec.put(end, entry);
  };
  for (Entry entry : entries) {
    const Oid source = SourceId::from_code(entry.source).relid;
    entry.changes < 0 ? note_alteration(source) : note_writer(source, entry.transaction);
    entry.written = written.value_or(entry.written);
    for (; entry.record.size() > kMaxRecord;
         entry.record.remove_prefix(kMaxRecord), entry.offset += kMaxRecord) {
      Entry piece = entry;
      piece.changes = Entry::Continued;
      piece.record = entry.record.substr(0, kMaxRecord);
      put(piece);
    }
    put(entry);
  }
  row.insert(segment, end, 0);
}

[[gnu::hot]] int64 bytes_in_use(Relation segment) {
  const BlockNumber page = RelationGetTargetBlock(segment);
  return int64{page != InvalidBlockNumber ? page : RelationGetNumberOfBlocks(segment)} * BLCKSZ;
}

bool read_segment(Oid segment, const Wanted& wanted, const EntryTest& visit) {
  Assert(ActiveSnapshotSet());
  return read_pages(segment, MaxBlockNumber, wanted, visit);
}

void forget_pages_but_of(const std::vector<Oid>& segments) { decoded_pages().keep_only(segments); }

bool has_no_entry(Oid segment, const EntryTest& test) {
  bool none = true;
  return read_segment(segment, {test}, [&](const Entry&) { return none = false; }) && none;
}

// The first page has no entries.
bool has_header(Oid segment) { return read_pages(segment, 1, {}, nullptr); }

}  // namespace pg_trickle::capture
