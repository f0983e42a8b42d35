// Bookkeeping rows. A ledger is a materialized view in the store schema that only this code writes: unlike
// a table, no publication can include it. Its first column is an OID, and leads its index.
#pragma once

#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::catalog {

using Integers = std::vector<int64>;

Datum integers_datum(const Integers& values);

// Reads a row's columns in order. A row whose visitor throws std::out_of_range is malformed, and counts as
// missing.
class LedgerRow {
 public:
  LedgerRow(Relation ledger, HeapTuple tuple) : ledger_(ledger), tuple_(tuple) {}
  pg::Value value();
  Datum datum() { return value().value_or(0); }
  std::string text() { return pg::text_of(present()); }
  // They must come in groups of that many.
  Integers integers(size_t group = 1);
  void remove() const;
  [[nodiscard]] bool is_untouched() const {
    return HeapTupleHeaderGetRawXmax(tuple_->t_data) == InvalidTransactionId;
  }

 private:
  Datum present();

  Relation ledger_;
  HeapTuple tuple_;
  int column_ = 0;
};

class Ledger {
 public:
  using Key = std::vector<Oid>;

  explicit Ledger(const std::string& name);
  // Sees the latest committed rows and this transaction's own, whatever the isolation level.
  void read(const Key& key, const std::function<void(LedgerRow&)>& visit, int64 limit = PG_INT64_MAX) const;
  // The same for a key that has one row at most.
  void find(const Key& key, const std::function<void(LedgerRow&)>& visit) const;
  // As find(), but false where that would wait for a lock.
  [[nodiscard]] bool try_find(const Key& key, const std::function<void(LedgerRow&)>& visit) const;
  // The key's row as `snapshot` sees it.
  void find_on(const Key& key, Snapshot snapshot, const std::function<void(LedgerRow&)>& visit) const;
  // Whether nobody has begun to change that row, even in a transaction that then failed.
  [[nodiscard]] bool untouched_since(const Key& key, Snapshot snapshot) const;
  // Whether the key's row is as `snapshot` sees it.
  [[nodiscard]] bool unchanged_since(const Key& key, Snapshot snapshot) const;
  // Before a read that removes rows, or REINDEX could deadlock with it.
  void lock_for_writing() const;
  void add(const std::vector<pg::Value>& row) const;
  // The caller must hold the lock that guards the key.
  void put(const Key& key, const std::vector<pg::Value>& row) const;
  void remove(const Key& key) const;
  // Adds the rows of one table again, for another.
  void copy(Oid from, Oid to) const;

 private:
  // A null snapshot stands for the latest.
  void scan(const Key& key, Snapshot snapshot, const std::function<void(Relation, HeapTuple)>& visit,
            int64 limit, ScanDirection direction) const;
  void find_row(const Key& key, Snapshot snapshot,
                const std::function<void(Relation, HeapTuple)>& visit) const;
  // The caller has locked the ledger: until then REINDEX CONCURRENTLY can replace its index.
  [[nodiscard]] Oid index() const;

  std::string name_;
  Oid relid_;
};

// Removes all rows, of whatever format.
void discard_ledger(const std::string& name);

}  // namespace pg_trickle::catalog
