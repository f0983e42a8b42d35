#include "pg_trickle/catalog/ledger.hpp"

#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::catalog {
namespace {

auto as_rows(const std::function<void(LedgerRow&)>& visit) {
  return [&visit](Relation ledger, HeapTuple tuple) {
    LedgerRow row(ledger, tuple);
    try {
      visit(row);
    } catch (const std::out_of_range&) {
      return;
    }
  };
}

}  // namespace

Datum integers_datum(const Integers& values) {
  std::vector<Datum> elements(values.begin(), values.end());
  return PointerGetDatum(PG(construct_array(elements.data(), static_cast<int>(elements.size()), INT8OID,
                                            sizeof(int64), true, TYPALIGN_DOUBLE)));
}

pg::Value LedgerRow::value() { return pg::field_of(ledger_, tuple_, ++column_); }

Datum LedgerRow::present() {
  const pg::Value stored = value();
  if (!stored) throw std::out_of_range("a ledger's row lacks a value");
  return *stored;
}

Integers LedgerRow::integers(size_t group) {
  const Datum stored = present();
  ArrayType* array = PG(DatumGetArrayTypeP(stored));
  const size_t count = ARR_NDIM(array) == 0 ? 0 : ARR_DIMS(array)[0];
  if (ARR_HASNULL(array) || count % group != 0 ||
      ARR_DATA_OFFSET(array) + count * sizeof(int64) != ARR_SIZE(array))
    throw std::out_of_range("a ledger's row is malformed");
  const auto* first = reinterpret_cast<const int64*>(ARR_DATA_PTR(array));
  return {first, first + count};
}

void LedgerRow::remove() const { PG(CatalogTupleDelete(ledger_, &tuple_->t_self)); }

Ledger::Ledger(const std::string& name)
    : name_(name), relid_(store_is_usable() ? pg::store_relation(name) : InvalidOid) {}

Oid Ledger::index() const {
  Assert(pg::holds_lock(relid_, AccessShareLock));
  return pg::store_relation(name_ + "_key");
}

void Ledger::scan(const Key& key, Snapshot snapshot, const std::function<void(Relation, HeapTuple)>& visit,
                  int64 limit, ScanDirection direction) const {
  if (relid_ == InvalidOid) return;
  pg::ReadLocks locks;
  locks.take(relid_);
  std::optional<pg::UseSnapshot> latest;
  if (snapshot == nullptr) latest.emplace(pg::latest_snapshot());
  pg::scan(relid_, key.empty() ? InvalidOid : index(), key, latest ? GetActiveSnapshot() : snapshot, visit,
           limit, direction);
}

// Behind a long snapshot a row's old versions stay, and the newest is the last in the index.
void Ledger::find_row(const Key& key, Snapshot snapshot,
                      const std::function<void(Relation, HeapTuple)>& visit) const {
  scan(key, snapshot, visit, 1, BackwardScanDirection);
}

void Ledger::find(const Key& key, const std::function<void(LedgerRow&)>& visit) const {
  find_row(key, nullptr, as_rows(visit));
}

bool Ledger::try_find(const Key& key, const std::function<void(LedgerRow&)>& visit) const {
  if (relid_ == InvalidOid) return true;
  pg::ReadLocks locks;
  if (!locks.try_take(relid_)) return false;
  const Oid by_key = index();
  const Oid usable = by_key != InvalidOid && locks.try_take(by_key) ? by_key : InvalidOid;
  const pg::UseSnapshot latest(pg::latest_snapshot());
  bool readable = true;
  const auto take = [&](Relation ledger, HeapTuple tuple) {
    readable = !HeapTupleHasExternal(tuple) || locks.try_take_with_indexes(ledger->rd_rel->reltoastrelid);
    if (readable) as_rows(visit)(ledger, tuple);
  };
  pg::scan(relid_, usable, key, GetActiveSnapshot(), take, 1, BackwardScanDirection);
  return readable;
}

void Ledger::read(const Key& key, const std::function<void(LedgerRow&)>& visit, int64 limit) const {
  scan(key, nullptr, as_rows(visit), limit, ForwardScanDirection);
}

void Ledger::find_on(const Key& key, Snapshot snapshot, const std::function<void(LedgerRow&)>& visit) const {
  find_row(key, snapshot, as_rows(visit));
}

bool Ledger::untouched_since(const Key& key, Snapshot snapshot) const {
  bool untouched = true;
  find_on(key, snapshot, [&](LedgerRow& row) { untouched = row.is_untouched(); });
  return untouched;
}

bool Ledger::unchanged_since(const Key& key, Snapshot snapshot) const {
  if (relid_ == InvalidOid) return true;
  // VACUUM FULL must not move the row between the two looks.
  pg::ReadLocks locks;
  locks.take(relid_);
  ItemPointerData then{};
  ItemPointerData now{};
  find_row(key, snapshot, [&](Relation, HeapTuple tuple) { then = tuple->t_self; });
  find_row(key, nullptr, [&](Relation, HeapTuple tuple) { now = tuple->t_self; });
  return std::memcmp(&then, &now, sizeof now) == 0;
}

void Ledger::lock_for_writing() const {
  if (relid_ != InvalidOid) PG(LockRelationOid(relid_, RowExclusiveLock));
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
  lock_for_writing();
  bool found = false;
  find_row(key, nullptr, [&](Relation ledger, HeapTuple old) {
    HeapTuple tuple = pg::form_tuple(ledger->rd_att, row);
    PG(CatalogTupleUpdate(ledger, &old->t_self, tuple));
    found = true;
  });
  if (!found) add(row);
  PG(CommandCounterIncrement());
}

void Ledger::remove(const Key& key) const {
  if (relid_ == InvalidOid) return;
  lock_for_writing();
  read(key, [](LedgerRow& row) { row.remove(); });
  PG(CommandCounterIncrement());
}

void Ledger::copy(Oid from, Oid to) const {
  lock_for_writing();
  const auto add_copy = [&](Relation ledger, HeapTuple tuple) {
    std::vector<pg::Value> row{ObjectIdGetDatum(to)};
    for (int column = 2; column <= ledger->rd_att->natts; ++column)
      row.push_back(pg::field_of(ledger, tuple, column));
    add(row);
  };
  scan({from}, nullptr, add_copy, PG_INT64_MAX, ForwardScanDirection);
}

void discard_ledger(const std::string& name) {
  const Oid ledger = pg::store_relation(name);
  if (ledger == InvalidOid) return;
  PG(LockRelationOid(ledger, RowExclusiveLock));
  pg::scan(ledger, InvalidOid, {}, GetActiveSnapshot(),
           [](Relation rows, HeapTuple row) { LedgerRow(rows, row).remove(); });
}

}  // namespace pg_trickle::catalog
