// The frozen rows that users have erased, for a table whose rows can freeze by their state alone.
//
// After a gap such a table takes the closed rows that its sources hold and it lacks, and only this log tells
// those from the erased ones. It is a table in the store, so that dumps carry it, and holds digests of keys,
// so that no erased value stays behind. A log that is in use has a row at least. An empty one knows nothing,
// as after an update from a release without one, and the next refresh takes every missing row for erased.
#pragma once

#include "pg_trickle/pg/rows.hpp"
#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::frozen {

class ErasureLog {
 public:
  explicit ErasureLog(const catalog::Definition& definition);

  // InvalidOid if there is none.
  [[nodiscard]] Oid table() const { return table_; }
  // A null snapshot is the latest.
  [[nodiscard]] bool is_in_use(Snapshot snapshot) const { return has_rows(1, snapshot); }
  // On the active snapshot.
  void add_digests_to(pg::RowStore& digests) const;
  [[nodiscard]] bool has_erasures() const { return has_rows(2, nullptr); }

  // These need the stream table's Refresh lock.
  void add(Datum digest) const;
  void begin_use() const;
  void clear() const;

 private:
  [[nodiscard]] bool has_rows(int64 least, Snapshot snapshot) const;

  Oid table_;
};

// Brings the key in the table's definition up to date, and makes, empties or drops the log to match.
void reconcile_key(refresh::Compiled& compiled, state::State& state);
// After a restore or a change of owner.
void adopt_erasure_log(const catalog::Definition& definition);
// Of the row's columns in an `erasure_key`. It goes by their text, which a restore leaves alone.
Datum key_digest(TupleTableSlot* row, const std::string& erasure_key);

}  // namespace pg_trickle::frozen
