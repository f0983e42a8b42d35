#include "pg_trickle/capture/recorder.hpp"

#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/pg/budget.hpp"

namespace pg_trickle::capture {
namespace {

constexpr int kFirstAllocation = 128;
// A larger change is a gap. Its record could pass what the server can allocate, and fail the write.
constexpr size_t kMaxChangeBytes = size_t{128} << 20;

// The subtransaction that marked each segment's gap, so that a full buffer takes one more row from it.
std::map<Oid, TransactionId>& gaps_marked() {
  static auto* marked = new std::map<Oid, TransactionId>;
  return *marked;
}

// Leaves the target's columns alone, since a record may be half made.
Oid follow_rotation(Target& target) {
  const auto capture = find_capture(target.source);
  if (!capture) return InvalidOid;
  target.watch.reset();
  target.retired_bytes = capture->retired_bytes;
  return target.segment = capture->active_segment(target.table);
}

}  // namespace

[[gnu::hot]] Recorder::Recorder(Target& target)
    : target_(target),
      fields_(static_cast<Field*>(palloc(sizeof(Field) * target.fields.size())), target.fields.size()),
      width_(target.width),
      header_(static_cast<int>(target.layout.size())) {
  std::ranges::copy(target.fields, fields_.begin());
  // Most statements change one row, and initStringInfo()'s kilobyte would cost them a malloc.
  record_ = {static_cast<char*>(palloc(kFirstAllocation)), 0, kFirstAllocation, 0};
  append(target.layout.data(), header_);
}

[[gnu::hot]] void Recorder::add(TupleTableSlot* before, TupleTableSlot* after) {
  if (full_) return;
  if (before != nullptr) slot_getsomeattrs(before, width_);
  if (after != nullptr) slot_getsomeattrs(after, width_);
  if (before != nullptr && after != nullptr && same_fields(before, after)) return;
  const int start = record_.len;
  if (before != nullptr) append_change(-1, before);
  if (after != nullptr) append_change(1, after);
  if (full_) return mark_gap(catalog::Gap::ChangeTooLarge);
  if (record_.len > static_cast<int>(kMaxPayload) && changes_ > 0) {
    write(start);
    std::memmove(record_.data + header_, record_.data + start, record_.len - start);
    record_.len -= start - header_;
  }
  ++changes_;
  if (record_.len <= static_cast<int>(kMaxPayload)) return;
  // A statement has a recorder for each partition, so none may hold on to a wide row, or to room for one.
  write(record_.len);
  record_ = {static_cast<char*>(repalloc(record_.data, BLCKSZ)), header_, BLCKSZ, 0};
}

[[gnu::hot]] void Recorder::finish() {
  if (changes_ > 0 && !full_) write(record_.len);
}

void Recorder::mark_gap(catalog::Gap::Cause cause) {
  Relation segment = open_segment();
  if (segment == nullptr) return;
  TransactionId& marked = *pg::entry([&] { return &gaps_marked()[RelationGetRelid(segment)]; });
  if (marked != GetCurrentTransactionId())
    append_row(segment, SegmentRow::Gap, {reinterpret_cast<const char*>(&cause), sizeof cause});
  marked = GetCurrentTransactionId();
  RelationClose(segment);
}

inline void Recorder::append(const void* bytes, size_t length) {
  if (record_.len + length >= static_cast<size_t>(record_.maxlen))
    enlargeStringInfo(&record_, static_cast<int>(length));
  std::memcpy(record_.data + record_.len, bytes, length);
  record_.len += static_cast<int>(length);
}

[[gnu::hot]] void Recorder::append_change(int8 sign, TupleTableSlot* row) {
  append(&sign, 1);
  for (const Field& field : fields_) {
    const uint8 present = row->tts_isnull[field.position] ? 0 : 1;
    append(&present, 1);
    if (present != 0) append_value(row->tts_values[field.position], field);
  }
}

inline void Recorder::append_value(Datum value, const Field& field) {
  if (field.by_value) {
    // Copying a whole Datum takes one instruction; the surplus is given back.
    Datum stored = 0;
    store_att_byval(&stored, value, field.length);
    append(&stored, sizeof stored);
    record_.len -= static_cast<int>(sizeof stored) - field.length;
    return;
  }
  auto* bytes = reinterpret_cast<varlena*>(DatumGetPointer(value));
  if (field.length > 0) return append(bytes, field.length);
  full_ = full_ || record_.len + (VARATT_IS_EXTERNAL(bytes) ? toast_datum_size(value) : VARSIZE_ANY(bytes)) >
                       kMaxChangeBytes;
  if (full_) return;
  varlena* inline_bytes = VARATT_IS_EXTERNAL(bytes) ? detoast_external_attr(bytes) : bytes;
  const uint32 size = VARSIZE_ANY(inline_bytes);
  append(&size, sizeof size);
  append(inline_bytes, size);
  if (inline_bytes != bytes) pfree(inline_bytes);
}

[[gnu::hot]] bool Recorder::same_fields(TupleTableSlot* before, TupleTableSlot* after) const {
  return std::ranges::all_of(fields_, [&](const Field& field) {
    const int i = field.position;
    if (before->tts_isnull[i] || after->tts_isnull[i]) return before->tts_isnull[i] == after->tts_isnull[i];
    return datumIsEqual(before->tts_values[i], after->tts_values[i], field.by_value, field.length);
  });
}

// Only a retired segment is ever locked against writers, so a refusal means that ours is out of date. Null
// for a segment that is gone: that is a gap which every reader finds for itself.
[[gnu::hot]] Relation Recorder::open_segment() {
  Oid relid = target_.segment;
  bool locked = relid != InvalidOid && ConditionalLockRelationOid(relid, RowExclusiveLock);
  while (!locked || !target_.is_current()) {
    AcceptInvalidationMessages();
    const Oid active = pg::entry([&] { return follow_rotation(target_); });
    if (active == InvalidOid) return nullptr;
    if (active == relid && locked) break;
    if (active == relid) LockRelationOid(relid, RowExclusiveLock);
    locked = active == relid || ConditionalLockRelationOid(active, RowExclusiveLock);
    relid = active;
  }
  return RelationIdGetRelation(relid);
}

[[gnu::hot]] bool Recorder::has_room(Relation segment, int length) const {
  BlockNumber page = RelationGetTargetBlock(segment);
  if (page == InvalidBlockNumber) page = RelationGetNumberOfBlocks(segment);
  // The last two pages are kept for gap rows.
  return target_.retired_bytes + (int64{page} + 2) * BLCKSZ + length <=
         pg::limit_bytes(pg::Component::ChangeBuffer);
}

[[gnu::hot]] void Recorder::write(int length) {
  const int32 changes = std::exchange(changes_, 0);
  Relation segment = open_segment();
  if (segment == nullptr) return;
  full_ = !has_room(segment, length);
  if (full_) {
    pg::count_limit_hit(pg::Component::ChangeBuffer);
    mark_gap(catalog::Gap::BufferFull);
  } else {
    std::string_view rest(record_.data, length);
    for (; rest.size() > kMaxPayload; rest.remove_prefix(kMaxPayload)) {
      append_row(segment, SegmentRow::Continued, rest.substr(0, kMaxPayload));
    }
    append_row(segment, changes, rest);
  }
  RelationClose(segment);
}

void mark_gap(SourceId source, catalog::Gap::Cause cause) {
  Target target{.source = source, .table = source.relid};
  PG(Recorder(target).mark_gap(cause));
}

void note_buffers_read() { gaps_marked().clear(); }

}  // namespace pg_trickle::capture
