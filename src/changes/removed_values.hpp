// Finds the out-of-line values that updates left in place, and recorded only by their pointers. To the
// reader's snapshot such a value is either still in its table, or a pending change has removed it and carries
// it whole.
#pragma once

#include "pg_trickle/capture/record.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/scope.hpp"

extern "C" {
#include <access/toast_internals.h>
}

namespace pg_trickle::changes {

class RemovedValues : pg::Scope {
 public:
  RemovedValues() = default;
  ~RemovedValues() {
    if (file_ != nullptr && !unwinding()) BufFileClose(file_);
  }

  // Call for every pending record first. False if the index of them has outgrown its memory.
  bool collect(std::string_view record) {
    reader_.open(record);
    for (capture::Change change{}; (change = reader_.next()) != capture::Change::None;) {
      if (change == capture::Change::Insert) continue;
      for (const capture::RecordValue& value : reader_.before()) {
        if (value.tag == capture::Tag::Removed) keep(value);
      }
    }
    return std::ssize(places_) * kBytesPerPlace <= pg::limit_bytes(pg::Component::DeltaPipeline) / 4;
  }

  // In the current memory context. VACUUM FULL keeps the pointer of a value that stays out of line, but may
  // find room for it in its row. So where the table was `rewritten` the result can be 0.
  Datum fetch(std::string_view pointer, bool rewritten) {
    const auto found = places_.find(std::string(pointer));
    if (found == places_.end()) {
      auto* stored = reinterpret_cast<varlena*>(const_cast<char*>(pointer.data()));
      if (!rewritten) return PointerGetDatum(PG(detoast_external_attr(stored)));
      return is_stored(stored) ? PointerGetDatum(PG(detoast_external_attr(stored))) : 0;
    }
    const Place& place = found->second;
    void* value = PG(palloc(place.length));
    if (PG(BufFileSeek(file_, place.file, place.offset, SEEK_SET)) != 0 ||
        PG(BufFileRead(file_, value, place.length)) != place.length)
      throw pg::Error(ERRCODE_IO_ERROR, "could not read a captured value from its temporary file");
    return PointerGetDatum(value);
  }

 private:
  struct Place {
    int file;
    off_t offset;
    size_t length;
  };
  static constexpr int64 kBytesPerPlace = 128;

  static bool is_stored(varlena* stored) {
    varatt_external value{};
    std::memcpy(&value, VARDATA_EXTERNAL(stored), sizeof value);
    if (PG(get_rel_relkind(value.va_toastrelid)) != RELKIND_TOASTVALUE) return false;
    const pg::OpenRelation chunks(value.va_toastrelid, AccessShareLock);
    SnapshotData snapshot{.snapshot_type = SNAPSHOT_TOAST};
    size_t bytes = 0;
    pg::scan(value.va_toastrelid, PG(toast_get_valid_index(value.va_toastrelid, AccessShareLock)),
             {value.va_valueid}, &snapshot, [&](Relation table, HeapTuple chunk) {
               bool null = false;
               bytes += VARSIZE_ANY_EXHDR(DatumGetPointer(PG(heap_getattr(chunk, 3, table->rd_att, &null))));
             });
    return bytes == VARATT_EXTERNAL_GET_EXTSIZE(value);
  }

  void keep(const capture::RecordValue& value) {
    Place& place = places_[std::string(value.pointer)];
    place.length = value.bytes.size();
    const pg::AllocateIn own(arena_.get());
    if (file_ == nullptr) file_ = PG(BufFileCreateTemp(false));
    BufFileTell(file_, &place.file, &place.offset);
    PG(BufFileWrite(file_, const_cast<char*>(value.bytes.data()), place.length));
  }

  pg::Arena arena_;
  BufFile* file_ = nullptr;
  capture::RecordReader reader_;
  std::map<std::string, Place> places_;
};

}  // namespace pg_trickle::changes
