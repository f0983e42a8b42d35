// Rows in a temporary file, from which those with a given hash can be read without reading the rest.
#pragma once

#include "pg_trickle/pg/server.hpp"

namespace pg_trickle::immediate {

// It lives in the current memory context, and raises errors the server's way.
class HashedRows {
 public:
  explicit HashedRows(int64 count);
  void add(TupleTableSlot* row, uint32 hash);
  void finish();

  // next() then gives those rows and some others, or without a hash none.
  void seek(std::optional<uint32> hash);
  // Fills a minimal slot.
  bool next(TupleTableSlot* row);
  void close();

 private:
  struct Bucket {
    off_t offset;
    int file;
    int64 rows;
  };

  void read(void* to, size_t bytes);

  uint32 buckets_;
  Bucket* directory_;
  TupleTableSlot* entry_;
  Tuplesortstate* sort_;
  BufFile* file_ = nullptr;
  MemoryContext memory_ = CurrentMemoryContext;
  int64 remaining_ = 0;
};

}  // namespace pg_trickle::immediate
