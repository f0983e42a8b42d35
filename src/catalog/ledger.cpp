#include "pg_trickle/catalog/ledger.hpp"

#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::catalog {

Datum integers_datum(const Integers& values) {
  std::vector<Datum> elements(values.begin(), values.end());
  return PointerGetDatum(PG(construct_array(elements.data(), static_cast<int>(elements.size()), INT8OID,
                                            sizeof(int64), true, TYPALIGN_DOUBLE)));
}

pg::Value LedgerRow::value() {
  bool null = false;
  const Datum datum = PG(heap_getattr(tuple_, ++column_, ledger_->rd_att, &null));
  return null ? pg::Value() : datum;
}

Integers LedgerRow::integers() {
  const Datum stored = datum();
  ArrayType* array = PG(DatumGetArrayTypeP(stored));
  const auto* first = reinterpret_cast<const int64*>(ARR_DATA_PTR(array));
  return {first, first + (ARR_NDIM(array) == 0 ? 0 : ARR_DIMS(array)[0])};
}

void LedgerRow::remove() const { PG(CatalogTupleDelete(ledger_, &tuple_->t_self)); }

Ledger::Ledger(const std::string& name)
    : relid_(store_is_usable() ? pg::store_relation(name) : InvalidOid),
      index_(pg::store_relation(name + "_key")) {}

void Ledger::scan_latest(const Key& key, const std::function<void(Relation, HeapTuple)>& visit, int64 limit,
                         ScanDirection direction) const {
  if (relid_ == InvalidOid) return;
  const pg::UseSnapshot latest(PG(GetLatestSnapshot()));
  pg::scan(relid_, key.empty() ? InvalidOid : index_, key, GetActiveSnapshot(), visit, limit, direction);
}

// Behind a long snapshot a row's old versions stay, and the newest is the last in the index.
void Ledger::find_latest(const Key& key, const std::function<void(Relation, HeapTuple)>& visit) const {
  scan_latest(key, visit, 1, BackwardScanDirection);
}

void Ledger::find(const Key& key, const std::function<void(LedgerRow&)>& visit) const {
  find_latest(key, [&](Relation ledger, HeapTuple tuple) {
    LedgerRow row(ledger, tuple);
    visit(row);
  });
}

void Ledger::read(const Key& key, const std::function<void(LedgerRow&)>& visit, int64 limit) const {
  scan_latest(
      key,
      [&](Relation ledger, HeapTuple tuple) {
        LedgerRow row(ledger, tuple);
        visit(row);
      },
      limit, ForwardScanDirection);
}

void Ledger::find_on(const Key& key, Snapshot snapshot, const std::function<void(LedgerRow&)>& visit) const {
  if (relid_ == InvalidOid) return;
  const auto each = [&](Relation ledger, HeapTuple tuple) {
    LedgerRow row(ledger, tuple);
    visit(row);
  };
  pg::scan(relid_, index_, key, snapshot, each, 1, BackwardScanDirection);
}

bool Ledger::untouched_since(const Key& key, Snapshot snapshot) const {
  bool untouched = true;
  find_on(key, snapshot, [&](LedgerRow& row) { untouched = row.is_untouched(); });
  return untouched;
}

bool Ledger::unchanged_since(const Key& key, Snapshot snapshot) const {
  ItemPointerData then{};
  ItemPointerData now{};
  pg::scan(relid_, index_, key, snapshot, [&](Relation, HeapTuple tuple) { then = tuple->t_self; });
  find_latest(key, [&](Relation, HeapTuple tuple) { now = tuple->t_self; });
  return std::memcmp(&then, &now, sizeof now) == 0;
}

void Ledger::add(const std::vector<pg::Value>& row) const {
  require_usable_store();
  const pg::OpenRelation ledger(relid_, RowExclusiveLock);
  HeapTuple tuple = pg::form_tuple(ledger->rd_att, row);
  PG(CatalogTupleInsert(ledger.get(), tuple));
  PG(CommandCounterIncrement());
}

void Ledger::put(const Key& key, const std::vector<pg::Value>& row) const {
  require_usable_store();
  PG(LockRelationOid(relid_, RowExclusiveLock));
  bool found = false;
  find_latest(key, [&](Relation ledger, HeapTuple old) {
    HeapTuple tuple = pg::form_tuple(ledger->rd_att, row);
    PG(CatalogTupleUpdate(ledger, &old->t_self, tuple));
    found = true;
  });
  if (!found) add(row);
  PG(CommandCounterIncrement());
}

void Ledger::remove(const Key& key) const {
  if (relid_ == InvalidOid) return;
  PG(LockRelationOid(relid_, RowExclusiveLock));
  read(key, [](LedgerRow& row) { row.remove(); });
  PG(CommandCounterIncrement());
}

void discard_ledger(const std::string& name) {
  const Oid ledger = pg::store_relation(name);
  if (ledger == InvalidOid) return;
  PG(LockRelationOid(ledger, RowExclusiveLock));
  pg::scan(ledger, InvalidOid, {}, GetActiveSnapshot(),
           [](Relation rows, HeapTuple row) { LedgerRow(rows, row).remove(); });
}

}  // namespace pg_trickle::catalog
