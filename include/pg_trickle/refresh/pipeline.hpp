// Delta SQL -> cursor -> netting -> batches -> MERGE. All of it needs an SPI connection.
#pragma once

#include "pg_trickle/catalog/history.hpp"
#include "pg_trickle/refresh/compiled.hpp"
#include "pg_trickle/refresh/rows.hpp"

namespace pg_trickle::refresh {

// Whether one more sub-transaction that writes still fits this backend's cache of them. Past that, every
// snapshot on the server gets slower.
bool subtransaction_fits();
// Whether a refresh is writing `table` from the current trigger depth.
bool is_merging_into(Oid table);
// Whether the rows or the SQL are at fault, rather than the server, a lock or a cancellation.
bool is_query_error(const pg::Error& error);

// The rows of a stage's SQL, on the active snapshot.
class Cursor : pg::Scope {
 public:
  // Fetches the first rows, for which sorted SQL evaluates everything. A failure here leaves the transaction
  // usable.
  Cursor(const std::function<SPIPlanPtr()>& prepare, int columns);
  ~Cursor();
  void net(const Netter::Sink& sink);
  // Gives the rows as they come, a batch at a time.
  void for_each_batch(const std::function<void(RowStore&)>& visit);

 private:
  void fetch();

  Portal portal_ = nullptr;
  std::unique_ptr<RowStore> fetched_;
  int columns_;
};

// Applies netted changes to one stage's table.
class Merger : pg::Scope {
 public:
  // What is applied is added to `applied`, if given. `after_batch` gets the number of rows so far.
  Merger(Compiled& compiled, size_t stage, RowStore* applied, std::function<void(int64)> after_batch);
  ~Merger();

  void apply(std::span<Netter::Version> versions);
  // Inserts a cursor's batch in which every row has weight 1.
  void append(RowStore& rows);
  // False if a row to remove was not there.
  bool finish();
  [[nodiscard]] const catalog::RowCounts& counts() const { return counts_; }
  // Whether a user's unique index could object to the changes being applied in any other order than ours.
  [[nodiscard]] bool order_matters() const;

 private:
  void remove(Netter::Version& version, std::span<Netter::Version> versions);
  void replace(ItemPointerData stored, TupleTableSlot* row, std::span<Netter::Version> versions);
  void add(TupleTableSlot* row, ItemPointer stored, bool keep);
  void flush(bool last);
  void merge_batch(RowStore& rows, bool only_batch);
  void merge(RowStore& rows);

  Compiled& compiled_;
  size_t stage_;
  RowStore* applied_;
  std::function<void(int64)> after_batch_;
  pg::OpenRelation table_;
  pg::OpenRelation index_;
  TupleDesc columns_;
  std::vector<int> attnums_;
  std::vector<std::set<int>> unique_columns_;  // of each user's unique index, by position
  TupleDesc batch_columns_;
  std::unique_ptr<RowStore> batch_;
  std::unique_ptr<RowStore> postponed_;
  int64 batch_bytes_ = 0;
  bool batch_removes_ = false;
  IndexScanDesc lookup_ = nullptr;
  TupleTableSlot* found_ = nullptr;
  std::vector<ScanKeyData> keys_;
  catalog::RowCounts counts_;
  bool complete_ = true;
};

// Bytes at which a batch is cut short.
int64 batch_byte_limit();
int64 row_bytes(TupleTableSlot* row);

}  // namespace pg_trickle::refresh
