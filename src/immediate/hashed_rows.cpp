#include "pg_trickle/immediate/hashed_rows.hpp"

namespace pg_trickle::immediate {
namespace {

constexpr int64 kMostBuckets = 65'521;

// A bucket's number, and a row as bytes.
TupleDesc entry_columns() {
  TupleDesc columns = CreateTemplateTupleDesc(2);
  TupleDescInitEntry(columns, 1, "bucket", INT8OID, -1, 0);
  TupleDescInitEntry(columns, 2, "row", BYTEAOID, -1, 0);
  return columns;
}

Tuplesortstate* sort_by_bucket(TupleDesc columns) {
  AttrNumber bucket = 1;
  Oid less = Int8LessOperator;
  Oid collation = InvalidOid;
  bool nulls_first = false;
  return tuplesort_begin_heap(columns, 1, &bucket, &less, &collation, &nulls_first, work_mem, nullptr,
                              TUPLESORT_NONE);
}

}  // namespace

HashedRows::HashedRows(int64 count)
    : buckets_(std::clamp<int64>(count, 1, kMostBuckets)),
      directory_(static_cast<Bucket*>(palloc0(buckets_ * sizeof(Bucket)))),
      entry_(MakeSingleTupleTableSlot(entry_columns(), &TTSOpsMinimalTuple)),
      sort_(sort_by_bucket(entry_->tts_tupleDescriptor)) {}

void HashedRows::add(TupleTableSlot* row, uint32 hash) {
  MinimalTuple tuple = ExecCopySlotMinimalTuple(row);
  text* bytes = cstring_to_text_with_len(reinterpret_cast<char*>(tuple), static_cast<int>(tuple->t_len));
  ExecClearTuple(entry_);
  entry_->tts_values[0] = Int64GetDatum(hash % buckets_);
  entry_->tts_values[1] = PointerGetDatum(bytes);
  entry_->tts_isnull[0] = entry_->tts_isnull[1] = false;
  tuplesort_puttupleslot(sort_, ExecStoreVirtualTuple(entry_));
  pfree(bytes);
  pfree(tuple);
}

void HashedRows::finish() {
  tuplesort_performsort(sort_);
  file_ = BufFileCreateTemp(false);
  while (tuplesort_gettupleslot(sort_, true, false, entry_, nullptr)) {
    slot_getallattrs(entry_);
    Bucket& bucket = directory_[DatumGetInt64(entry_->tts_values[0])];
    if (bucket.rows++ == 0) BufFileTell(file_, &bucket.file, &bucket.offset);
    char* bytes = DatumGetPointer(entry_->tts_values[1]);
    BufFileWrite(file_, VARDATA_ANY(bytes), VARSIZE_ANY_EXHDR(bytes));
  }
  tuplesort_end(sort_);
}

void HashedRows::seek(std::optional<uint32> hash) {
  const Bucket bucket = hash ? directory_[*hash % buckets_] : Bucket{};
  remaining_ = bucket.rows;
  if (remaining_ > 0 && BufFileSeek(file_, bucket.file, bucket.offset, SEEK_SET) != 0)
    ereport(ERROR, errcode(ERRCODE_IO_ERROR), errmsg("could not seek in a temporary file"));
}

void HashedRows::read(void* to, size_t bytes) {
  if (BufFileRead(file_, to, bytes) != bytes)
    ereport(ERROR, errcode(ERRCODE_IO_ERROR), errmsg("could not read a row from its temporary file"));
}

// A row begins with its length.
bool HashedRows::next(TupleTableSlot* row) {
  if (remaining_ == 0) return false;
  --remaining_;
  uint32 length = 0;
  read(&length, sizeof length);
  auto* tuple = static_cast<MinimalTuple>(MemoryContextAlloc(memory_, length));
  tuple->t_len = length;
  read(reinterpret_cast<char*>(tuple) + sizeof length, length - sizeof length);
  ExecStoreMinimalTuple(tuple, row, true);
  return true;
}

void HashedRows::close() { BufFileClose(file_); }

}  // namespace pg_trickle::immediate
