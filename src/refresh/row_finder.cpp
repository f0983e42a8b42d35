#include "pg_trickle/refresh/row_finder.hpp"

#include "pg_trickle/pg/compat.hpp"

namespace pg_trickle::refresh {

RowFinder::RowFinder(Relation table, Oid row_index, LOCKMODE mode) : table_(table), index_(row_index, mode) {
  for (int i = 0; i < table->rd_att->natts; ++i) {
    if (!TupleDescAttr(table->rd_att, i)->attisdropped) attnums_.push_back(i + 1);
  }
}

RowFinder::~RowFinder() {
  if (unwinding()) return;
  if (replaced_ != nullptr) ExecDropSingleTupleTableSlot(replaced_);
  if (lookup_ == nullptr) return;
  ExecDropSingleTupleTableSlot(found_);
  index_endscan(lookup_);
}

void RowFinder::begin_lookups() {
  const int count = IndexRelationGetNumberOfKeyAttributes(index_.get());
  lookup_ = PG(pg::compat::begin_index_scan(table_, index_.get(), GetActiveSnapshot(), count));
  found_ = PG(table_slot_create(table_, nullptr));
  keys_.resize(count);
  for (int i = 0; i < count; ++i) {
    const Oid type = index_->rd_opcintype[i];
    PG(ScanKeyInit(&keys_[i], static_cast<AttrNumber>(i + 1), BTEqualStrategyNumber,
                   get_opcode(get_opfamily_member(index_->rd_opfamily[i], type, type, BTEqualStrategyNumber)),
                   0));
    keys_[i].sk_collation = index_->rd_indcollation[i];
  }
}

// The index only finds candidates; the row's image decides.
bool RowFinder::find(Netter::Version& version, const std::function<void(ItemPointerData)>& visit) {
  if (ItemPointerIsValid(&version.stored)) {
    visit(version.stored);
    if (++version.weight == 0) return true;
  }
  if (lookup_ == nullptr) begin_lookups();
  const delta::Layout layout{static_cast<int>(attnums_.size())};
  const int count = static_cast<int>(keys_.size());
  for (int i = 0; i < count; ++i) {
    const int column = layout.identity() + i;
    keys_[i].sk_argument = version.row->tts_values[column];
    keys_[i].sk_flags = version.row->tts_isnull[column] ? SK_ISNULL | SK_SEARCHNULL : 0;
    keys_[i].sk_strategy = version.row->tts_isnull[column] ? InvalidStrategy : BTEqualStrategyNumber;
  }
  PG(index_rescan(lookup_, keys_.data(), count, nullptr, 0));
  while (version.weight < 0 && PG(index_getnext_slot(lookup_, ForwardScanDirection, found_))) {
    PG(slot_getallattrs(found_));
    bool same = true;
    for (int i = 0; same && i < layout.columns; ++i)
      same = pg::same_value(version.row, i, found_, attnums_[i] - 1);
    if (!same) continue;
    visit(found_->tts_tid);
    ++version.weight;
  }
  return version.weight == 0;
}

void RowFinder::reuse_large_values(ItemPointerData stored, TupleTableSlot* before, TupleTableSlot* after) {
  constexpr Size kLargeValue = 256;
  bool fetched = false;
  for (int i = 0; i < std::ssize(attnums_); ++i) {
    if (TupleDescAttr(after->tts_tupleDescriptor, i)->attlen != -1 || after->tts_isnull[i] ||
        PG(toast_raw_datum_size(after->tts_values[i])) < kLargeValue || !pg::same_value(before, i, after, i))
      continue;
    if (replaced_ == nullptr) replaced_ = PG(table_slot_create(table_, nullptr));
    if (!fetched && !PG(table_tuple_fetch_row_version(table_, &stored, SnapshotAny, replaced_))) return;
    fetched = true;
    after->tts_values[i] = PG(slot_getattr(replaced_, attnums_[i], &after->tts_isnull[i]));
  }
}

}  // namespace pg_trickle::refresh
