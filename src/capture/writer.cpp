// The capture trigger: all that the application's writes pay for. It uses no SPI, no planner and no index.
#include <unordered_map>

#include "pg_trickle/capture/capture.hpp"
#include "pg_trickle/capture/record.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/pg/budget.hpp"

namespace pg_trickle::capture {
namespace {

struct Field {
  int position;  // in the trigger's table, which may order its columns unlike the source
  int16 length;
  bool by_value;
};

// What one trigger needs to know, kept until a relation named in it changes.
struct Target {
  bool valid = false;
  Oid source = InvalidOid;
  Oid table = InvalidOid;
  Oid segment = InvalidOid;
  bool capturing = false;
  int64 retired_bytes = 0;
  std::string layout;
  std::vector<Field> fields;
  int width = 0;  // leading columns to deform
};

std::unordered_map<Oid, Target>* targets = nullptr;  // by trigger
// The subtransaction that marked each segment's gap, so that a full buffer takes one more row from it.
std::unordered_map<Oid, TransactionId>* gaps_marked = nullptr;

template <class T>
void append_plain(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void describe_fields(Target& target, const Capture& capture, TupleDesc columns) {
  std::string described;
  for (const auto& entry : capture.since) {
    const auto attnum = static_cast<AttrNumber>(entry.first);
    const char* name = attnum > 0 ? PG(get_attname(target.source, attnum, true)) : nullptr;
    const int local = name != nullptr ? PG(get_attnum(target.table, name)) : 0;
    if (local <= 0) continue;
    const auto* column = TupleDescAttr(columns, local - 1);
    target.fields.push_back({local - 1, column->attlen, column->attbyval});
    target.width = std::max(target.width, local);
    append_plain(described, RecordColumn{attnum, column->attlen});
  }
  append_plain(target.layout, static_cast<uint16>(target.fields.size()));
  target.layout += described;
}

void load(Target& target, const TriggerData& event) {
  const SourceId source = SourceId::from_code(std::stoll(event.tg_trigger->tgargs[0]));
  // Valid from here, so that an invalidation that arrives meanwhile is not lost.
  target = {.valid = true, .source = source.relid, .table = RelationGetRelid(event.tg_relation)};
  try {
    const auto capture = find_capture(source);
    if (!capture) return;
    target.segment = capture->active_segment();
    target.retired_bytes = capture->retired_bytes;
    target.capturing = capture->has({}) && std::ranges::count(capture->triggers, event.tg_trigger->tgoid) > 0;
    describe_fields(target, *capture, event.tg_relation->rd_att);
  } catch (...) {
    target.valid = false;
    throw;
  }
}

// Packs one statement's changes into records. Runs inside pg::call(), so it has no destructor.
class Recorder {
 public:
  Recorder(Target& target, const TriggerData& event) : target_(target), event_(event) {}

  void start() {
    initStringInfo(&record_);
    append(target_.layout.data(), target_.layout.size());
  }

  // False once the buffer is full.
  bool add(TupleTableSlot* before, TupleTableSlot* after) {
    if (before != nullptr) slot_getsomeattrs(before, target_.width);
    if (after != nullptr) slot_getsomeattrs(after, target_.width);
    if (before != nullptr && after != nullptr && same_fields(before, after)) return true;
    const int start = record_.len;
    if (before != nullptr) append_change(-1, before);
    if (after != nullptr) append_change(1, after);
    if (record_.len > static_cast<int>(kMaxPayload) && changes_ > 0) {
      if (!write(start)) return false;
      const int header = static_cast<int>(target_.layout.size());
      std::memmove(record_.data + header, record_.data + start, record_.len - start);
      record_.len -= start - header;
    }
    ++changes_;
    return true;
  }

  void finish() {
    if (changes_ > 0) write(record_.len);
    if (segment_ != nullptr) relation_close(segment_, NoLock);
  }

  void mark_gap() {
    if (!open_segment()) return;
    TransactionId& marked = (*gaps_marked)[RelationGetRelid(segment_)];
    if (marked != GetCurrentTransactionId()) append_row(segment_, SegmentRow::Gap, "");
    marked = GetCurrentTransactionId();
  }

 private:
  void append(const void* bytes, size_t length) {
    if (record_.len + length >= static_cast<size_t>(record_.maxlen))
      enlargeStringInfo(&record_, static_cast<int>(length));
    std::memcpy(record_.data + record_.len, bytes, length);
    record_.len += static_cast<int>(length);
  }

  bool same_fields(TupleTableSlot* before, TupleTableSlot* after) const {
    return std::ranges::all_of(target_.fields, [&](const Field& field) {
      const int i = field.position;
      if (before->tts_isnull[i] || after->tts_isnull[i]) return before->tts_isnull[i] == after->tts_isnull[i];
      return datumIsEqual(before->tts_values[i], after->tts_values[i], field.by_value, field.length);
    });
  }

  void append_change(int8 sign, TupleTableSlot* row) {
    append(&sign, 1);
    for (const Field& field : target_.fields) {
      const uint8 present = row->tts_isnull[field.position] ? 0 : 1;
      append(&present, 1);
      if (present != 0) append_value(row->tts_values[field.position], field);
    }
  }

  void append_value(Datum value, const Field& field) {
    if (field.by_value) {
      Datum stored = 0;
      store_att_byval(&stored, value, field.length);
      return append(&stored, field.length);
    }
    auto* bytes = reinterpret_cast<varlena*>(DatumGetPointer(value));
    if (field.length > 0) return append(bytes, field.length);
    varlena* inline_bytes = VARATT_IS_EXTERNAL(bytes) ? detoast_external_attr(bytes) : bytes;
    const uint32 size = VARSIZE_ANY(inline_bytes);
    append(&size, sizeof size);
    append(inline_bytes, size);
    if (inline_bytes != bytes) pfree(inline_bytes);
  }

  // Only a retired segment is ever locked against writers, so a refusal means that ours is out of date.
  bool open_segment() {
    if (segment_ != nullptr) return true;
    Oid relid = target_.segment;
    bool locked = ConditionalLockRelationOid(relid, RowExclusiveLock);
    while (!locked || !target_.valid) {
      AcceptInvalidationMessages();
      const Oid active = pg::entry([&] { return active_segment(); });
      if (active == InvalidOid) return false;
      if (active == relid && locked) break;
      if (active == relid) LockRelationOid(relid, RowExclusiveLock);
      locked = active == relid || ConditionalLockRelationOid(active, RowExclusiveLock);
      relid = active;
      target_.valid = false;
    }
    // A segment that is gone is a gap that every reader finds for itself.
    segment_ = RelationIdGetRelation(relid);
    return segment_ != nullptr;
  }

  [[nodiscard]] Oid active_segment() const {
    const auto capture = find_capture(SourceId::from_code(std::stoll(event_.tg_trigger->tgargs[0])));
    return capture ? capture->active_segment() : InvalidOid;
  }

  [[nodiscard]] bool is_full(int length) const {
    BlockNumber page = RelationGetTargetBlock(segment_);
    if (page == InvalidBlockNumber) page = RelationGetNumberOfBlocks(segment_);
    // The last two pages are kept for gap rows.
    return target_.retired_bytes + (int64{page} + 2) * BLCKSZ + length >
           pg::limit_bytes(pg::Component::ChangeBuffer);
  }

  bool write(int length) {
    const int32 changes = std::exchange(changes_, 0);
    if (!open_segment()) return false;
    if (is_full(length)) {
      pg::count_limit_hit(pg::Component::ChangeBuffer);
      mark_gap();
      return false;
    }
    std::string_view rest(record_.data, length);
    for (; rest.size() > kMaxPayload; rest.remove_prefix(kMaxPayload)) {
      append_row(segment_, SegmentRow::Continued, rest.substr(0, kMaxPayload));
    }
    append_row(segment_, changes, rest);
    return true;
  }

  Target& target_;
  const TriggerData& event_;
  StringInfoData record_{};
  int32 changes_ = 0;
  Relation segment_ = nullptr;
};

TupleTableSlot* start_reading(Tuplestorestate* rows, TupleDesc columns) {
  if (rows == nullptr) return nullptr;
  tuplestore_select_read_pointer(rows, tuplestore_alloc_read_pointer(rows, EXEC_FLAG_REWIND));
  tuplestore_rescan(rows);
  return MakeSingleTupleTableSlot(columns, &TTSOpsMinimalTuple);
}

// Old and new rows are paired only to skip pairs that are the same, so the pairing need not be the true one.
void record_statement(Recorder& recorder, const TriggerData& event) {
  TupleTableSlot* before = start_reading(event.tg_oldtable, event.tg_relation->rd_att);
  TupleTableSlot* after = start_reading(event.tg_newtable, event.tg_relation->rd_att);
  const auto next = [](Tuplestorestate* rows, TupleTableSlot* slot) {
    return rows != nullptr && tuplestore_gettupleslot(rows, true, false, slot) ? slot : nullptr;
  };
  for (;;) {
    CHECK_FOR_INTERRUPTS();
    TupleTableSlot* old_row = next(event.tg_oldtable, before);
    TupleTableSlot* new_row = next(event.tg_newtable, after);
    if ((old_row == nullptr && new_row == nullptr) || !recorder.add(old_row, new_row)) break;
  }
  if (before != nullptr) ExecDropSingleTupleTableSlot(before);
  if (after != nullptr) ExecDropSingleTupleTableSlot(after);
}

void record(Target& target, const TriggerData& event) {
  Recorder recorder(target, event);
  recorder.start();
  if (TRIGGER_FIRED_BY_TRUNCATE(event.tg_event)) {
    recorder.mark_gap();
  } else if (TRIGGER_FIRED_FOR_STATEMENT(event.tg_event)) {
    record_statement(recorder, event);
  } else if (TRIGGER_FIRED_BY_INSERT(event.tg_event)) {
    recorder.add(nullptr, event.tg_trigslot);
  } else {
    recorder.add(event.tg_trigslot, TRIGGER_FIRED_BY_UPDATE(event.tg_event) ? event.tg_newslot : nullptr);
  }
  recorder.finish();
}

}  // namespace

void mark_gap(SourceId source) {
  // Until the segment that we hold is still the active one: only that one cannot be sealed under us.
  for (Oid locked = InvalidOid;;) {
    const auto capture = find_capture(source);
    if (!capture || PG(get_rel_relkind(capture->active_segment())) == '\0') return;
    const pg::OpenRelation segment(capture->active_segment(), RowExclusiveLock);
    if (std::exchange(locked, segment->rd_id) == segment->rd_id)
      return PG(append_row(segment.get(), SegmentRow::Gap, ""));
  }
}

void note_buffers_read() { gaps_marked->clear(); }

void watch_captures() {
  targets = new std::unordered_map<Oid, Target>;
  gaps_marked = new std::unordered_map<Oid, TransactionId>;
  CacheRegisterRelcacheCallback(
      [](Datum, Oid relid) {
        for (auto& [trigger, target] : *targets) {
          if (relid == InvalidOid || relid == target.source || relid == target.table ||
              relid == target.segment || target.segment == InvalidOid) {
            target.valid = false;
          }
        }
      },
      0);
}

}  // namespace pg_trickle::capture

PG_TRICKLE_FUNCTION(capture) {
  using namespace pg_trickle;
  const auto* event = CALLED_AS_TRIGGER(fcinfo) ? reinterpret_cast<TriggerData*>(fcinfo->context) : nullptr;
  if (event == nullptr || !event->tg_trigger->tgisinternal) {
    throw pg::Error(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED,
                    "only pg_trickle's own triggers may capture changes");
  }
  capture::Target& target = (*capture::targets)[event->tg_trigger->tgoid];
  if (!target.valid || (!target.capturing && target.segment == InvalidOid)) capture::load(target, *event);
  if (target.capturing) PG(capture::record(target, *event));
  return PointerGetDatum(nullptr);
}
