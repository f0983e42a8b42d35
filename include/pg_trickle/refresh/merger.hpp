// The sink that applies a delta to its stage's table, in batches of one MERGE each. It needs an SPI
// connection.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"
#include "pg_trickle/refresh/row_finder.hpp"
#include "pg_trickle/refresh/sinks.hpp"

namespace pg_trickle::refresh {

// Whether a refresh is writing `table` from the current trigger depth.
bool is_merging_into(Oid table);
// Bytes at which a batch is cut short.
int64 batch_byte_limit();

class Merger final : public DeltaSink, pg::Scope {
 public:
  // `after_batch` gets the number of rows so far.
  Merger(Compiled& compiled, size_t stage, std::function<void(int64)> after_batch = {});

  void take(std::span<Netter::Version> versions) override;
  void take_additions(pg::RowStore& rows) override;
  std::optional<catalog::RowCounts> finish() override;
  // Whether a user's unique index could object to the changes being applied in any other order than ours.
  [[nodiscard]] bool order_matters() const;

 private:
  void replace(ItemPointerData stored, TupleTableSlot* row, std::span<Netter::Version> versions);
  void add(TupleTableSlot* row, ItemPointer stored, bool keep);
  void flush(bool last);
  void merge_batch(pg::RowStore& rows, bool only_batch);
  void merge(pg::RowStore& rows);

  Compiled& compiled_;
  size_t stage_;
  std::function<void(int64)> after_batch_;
  pg::OpenRelation table_;
  RowFinder finder_;
  TupleDesc columns_;
  std::vector<std::set<int>> unique_columns_;  // of each user's unique index, by position
  TupleDesc batch_columns_;
  std::unique_ptr<pg::RowStore> batch_;
  std::unique_ptr<pg::RowStore> postponed_;
  int64 batch_bytes_ = 0;
  bool batch_removes_ = false;
  catalog::RowCounts counts_;
  bool complete_ = true;
};

}  // namespace pg_trickle::refresh
