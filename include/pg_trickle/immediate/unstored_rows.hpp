// The rows of a scan that do not come from its table: what an overlay adds, or else the query's result.
#pragma once

#include "pg_trickle/immediate/answer.hpp"
#include "pg_trickle/immediate/hashed_rows.hpp"

namespace pg_trickle::immediate {

// It raises errors the server's way, and is destroyed with the statement's memory.
class UnstoredRows {
 public:
  explicit UnstoredRows(CustomScanState& scan);

  // Starts over. It may leave out rows that do not meet the scan's keys, or what is `asked`.
  void begin(const std::shared_ptr<const Answer>& answer, const Conditions& asked);
  // Fills the scan's slot.
  bool next();
  // Frees its rows.
  void close();

 private:
  struct Key {
    ExprState* of_row;
    ExprState* value;
    Oid collation;
    FmgrInfo row_hash;
    FmgrInfo value_hash;
  };

  void load(const Conditions& asked);
  void run(const Conditions& conditions);
  void rewind();
  bool fetch();
  void hash_rows(int64 count);
  std::optional<uint32> hash_of(ExprState* Key::*side, FmgrInfo Key::*function);

  CustomScanState& scan_;
  std::shared_ptr<const Overlay> overlay_;
  TupleTableSlot* row_;
  std::span<Key> keys_;
  Tuplestorestate* result_ = nullptr;
  Conditions loaded_;  // that the result's rows meet
  Cost spent_on_keys_ = 0;
  bool must_go_by_key_ = false;
  HashedRows* hashed_ = nullptr;
  size_t position_ = 0;
  int64 copies_given_ = 0;
  int64 scans_ = 0;
  BlockNumber rows_given_ = 0;
};

}  // namespace pg_trickle::immediate
