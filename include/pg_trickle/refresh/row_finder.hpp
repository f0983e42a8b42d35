// Finds the stored rows that a delta removes, on the active snapshot.
#pragma once

#include "pg_trickle/refresh/netter.hpp"

namespace pg_trickle::refresh {

class RowFinder : pg::Scope {
 public:
  RowFinder(Relation table, Oid row_index, LOCKMODE mode);
  ~RowFinder();

  // Visits one for each copy that goes, and raises the weight by it. False if some are not there.
  bool find(Netter::Version& version, const std::function<void(ItemPointerData)>& visit);
  // Puts the stored row's own form of each large value that an update leaves alone into `after`, until the
  // next call. Given any other, the server would compress and write it again.
  void reuse_large_values(ItemPointerData stored, TupleTableSlot* before, TupleTableSlot* after);
  // Of the table's live columns.
  [[nodiscard]] const std::vector<int>& attnums() const { return attnums_; }

 private:
  void begin_lookups();

  Relation table_;
  pg::OpenRelation index_;
  std::vector<int> attnums_;
  IndexScanDesc lookup_ = nullptr;
  TupleTableSlot* found_ = nullptr;
  TupleTableSlot* replaced_ = nullptr;
  std::vector<ScanKeyData> keys_;
};

}  // namespace pg_trickle::refresh
