#include "pg_trickle/capture/recorder.hpp"

#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/own_changes.hpp"
#include "pg_trickle/capture/segment.hpp"

namespace pg_trickle::capture {
namespace {

// A larger change is a gap. Its record could pass what the server can allocate, and fail the write.
constexpr size_t kMaxChangeBytes = size_t{128} << 20;

// An out-of-line value is the same if its pointer is, and the server then leaves it in place.
inline bool same_field(TupleTableSlot* before, TupleTableSlot* after, const Field& field) {
  const int i = field.position;
  if (before->tts_isnull[i] || after->tts_isnull[i]) return before->tts_isnull[i] == after->tts_isnull[i];
  return before->tts_values[i] == after->tts_values[i] ||
         (!field.by_value && datumIsEqual(before->tts_values[i], after->tts_values[i], false, field.length));
}

}  // namespace

[[gnu::hot]] Recorder::Recorder(Target& target, CommandId command)
    : target_(target),
      command_(command),
      fields_(few_fields_.data(), target.fields.size()),
      width_(target.width),
      header_(static_cast<int>(target.layout.size())),
      record_{few_bytes_.data(), 0, static_cast<int>(few_bytes_.size()), 0} {
  if (fields_.size() > few_fields_.size())
    fields_ = {static_cast<Field*>(palloc(fields_.size_bytes())), fields_.size()};
  std::copy_n(target.fields.data(), fields_.size(), fields_.data());
  target.layout.copy(reserve(header_), header_);
  record_.len = header_;
}

[[gnu::hot]] void Recorder::add(TupleTableSlot* before, TupleTableSlot* after) {
  if (full_) return;
  if (before != nullptr) slot_getsomeattrs(before, width_);
  if (after != nullptr) slot_getsomeattrs(after, width_);
  const bool update = before != nullptr && after != nullptr;
  const auto kept = [&](const Field& field) { return update && same_field(before, after, field); };
  if (update && std::ranges::all_of(fields_, kept)) return;
  const int start = record_.len;
  change_bytes_ = 0;
  append_byte(static_cast<uint8>(update             ? Change::Update
                                 : after != nullptr ? Change::Insert
                                                    : Change::Delete));
  for (const Field& field : before != nullptr ? fields_ : std::span<Field>())
    append_value(before, field, field.length < 0 && kept(field) ? Tag::Pointer : Tag::Removed);
  for (const Field& field : after != nullptr ? fields_ : std::span<Field>())
    kept(field) ? append_byte(static_cast<uint8>(Tag::Same)) : append_value(after, field, Tag::Bytes);
  if (full_) return append_gap(target_, catalog::Gap::ChangeTooLarge);
  if (place_ == 0) place_ = list_recorder(*this, target_.source.relid, command_);
  if (own_changes.is_journaling)
    add_to_journal(entry_of(1, start, record_.len), {record_.data, static_cast<size_t>(header_)});
  if (record_.len > static_cast<int>(kMaxRecord) && changes_ > 0) {
    write(start);
    std::memmove(record_.data + header_, record_.data + start, record_.len - start);
    record_.len -= start - header_;
  }
  ++changes_;
  if (record_.len <= static_cast<int>(kMaxRecord)) return;
  // A statement has a recorder for each partition, so none may hold on to a wide row, or to room for one.
  write(record_.len);
  record_ = {static_cast<char*>(repalloc(record_.data, BLCKSZ)), header_, BLCKSZ, 0};
}

[[gnu::hot]] void Recorder::finish() {
  if (changes_ > 0) write(record_.len);
  if (place_ != 0) unlist_recorder(std::exchange(place_, 0));
}

[[gnu::hot]] Entry Recorder::entry_of(int32 changes, int start, int end) const {
  Entry entry = new_entry(target_.source, changes, {record_.data + start, static_cast<size_t>(end - start)});
  entry.command = command_;
  return entry;
}

std::optional<Entry> Recorder::unfinished() const {
  return changes_ > 0 ? std::optional(PG(entry_of(changes_, 0, record_.len))) : std::nullopt;
}

void Recorder::grow(size_t length) {
  if (record_.data == few_bytes_.data()) {
    record_.data = static_cast<char*>(MemoryContextAlloc(memory_, few_bytes_.size()));
    std::copy_n(few_bytes_.data(), few_bytes_.size(), record_.data);
  }
  enlargeStringInfo(&record_, static_cast<int>(length));
}

inline char* Recorder::reserve(size_t length) {
  if (record_.len + length >= static_cast<size_t>(record_.maxlen)) grow(length);
  return record_.data + record_.len;
}

inline void Recorder::append_byte(uint8 byte) {
  *reserve(1) = static_cast<char>(byte);
  ++record_.len;
}

void Recorder::append_bytes(const void* bytes, size_t length) {
  char* out = put_varint(reserve(kMaxVarintBytes + length), length);
  std::memcpy(out, bytes, length);
  record_.len = static_cast<int>(out + length - record_.data);
}

[[gnu::always_inline]] inline void Recorder::append_value(TupleTableSlot* row, const Field& field,
                                                          Tag if_out_of_line) {
  if (row->tts_isnull[field.position]) return append_byte(static_cast<uint8>(Tag::Null));
  const Datum value = row->tts_values[field.position];
  if (field.by_value) {
    const char* end = put_integer(reserve(1 + kMaxVarintBytes), DatumGetInt64(value));
    record_.len = static_cast<int>(end - record_.data);
  } else if (field.length > 0) {
    append_byte(static_cast<uint8>(Tag::Bytes));
    append_bytes(DatumGetPointer(value), field.length);
  } else {
    append_varying(reinterpret_cast<varlena*>(DatumGetPointer(value)), if_out_of_line);
  }
}

void Recorder::append_varying(varlena* value, Tag if_out_of_line) {
  change_bytes_ += VARATT_IS_EXTERNAL(value) ? toast_datum_size(PointerGetDatum(value)) : VARSIZE_ANY(value);
  full_ = full_ || change_bytes_ > kMaxChangeBytes;
  if (full_) return;
  const Tag tag = VARATT_IS_EXTERNAL_ONDISK(value) ? if_out_of_line : Tag::Bytes;
  append_byte(static_cast<uint8>(tag));
  if (tag != Tag::Bytes) append_bytes(value, VARSIZE_EXTERNAL(value));
  if (tag == Tag::Pointer) return;
  varlena* whole = VARATT_IS_EXTERNAL(value) ? detoast_external_attr(value) : value;
  append_bytes(whole, VARSIZE_ANY(whole));
  if (whole != value) pfree(whole);
}

[[gnu::hot]] void Recorder::write(int length) {
  const Entry entry = entry_of(std::exchange(changes_, 0), 0, length);
  full_ = full_ || (!hold(target_, entry) && !append_entries(target_, {&entry, 1}));
}

}  // namespace pg_trickle::capture
