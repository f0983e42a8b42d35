// The rows of a scan that do not come from its table: what an overlay adds, or else the query's result.
#pragma once

#include "pg_trickle/immediate/answer.hpp"
#include "pg_trickle/immediate/hashed_rows.hpp"

namespace pg_trickle::immediate {

// It raises errors the server's way, and all that it holds is in the statement's memory.
class UnstoredRows {
 public:
  UnstoredRows(CustomScanState& scan, const Answer& answer);

  // Starts over. It may leave out rows that do not meet the scan's keys.
  void begin(bool keys_changed);
  // Fills the scan's slot.
  bool next();
  void close();

 private:
  struct Key {
    ExprState* of_row;
    ExprState* value;
    Oid op;
    Oid collation;
    AttrNumber column;  // if that is all that `of_row` is
    FmgrInfo row_hash;
    FmgrInfo value_hash;
  };

  void load(bool narrow);
  void rewind();
  bool fetch();
  void hash_rows(int64 count);
  std::optional<uint32> hash_of(ExprState* Key::*side, FmgrInfo Key::*function);

  CustomScanState& scan_;
  const Answer& answer_;
  TupleTableSlot* row_;
  std::span<Key> keys_;
  Tuplestorestate* result_ = nullptr;
  bool narrowed_ = false;  // the result has only the rows for the keys' first values
  HashedRows* hashed_ = nullptr;
  size_t position_ = 0;
  int64 copies_given_ = 0;
  int64 scans_ = 0;
};

}  // namespace pg_trickle::immediate
