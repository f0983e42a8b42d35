#include "pg_trickle/catalog/history.hpp"

#include "pg_trickle/catalog/ledger.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::catalog {

// Not by nextval(), which would change what the session's lastval() returns.
int64 next_serial_number() {
  const Oid sequence = pg::store_relation("serial_numbers");
  const pg::RunAs owner(pg::relation_owner(sequence));
  // First, so that nobody waits for it while holding up the others.
  PG(LockRelationOid(sequence, RowExclusiveLock));
  const LOCKTAG turn = pg::lock_tag(pg::Lock::Numbering, sequence);
  return pg::call([&] {
    LockAcquire(&turn, ExclusiveLock, false, false);
    LOCAL_FCINFO(arguments, 1);
    InitFunctionCallInfoData(*arguments, nullptr, 1, InvalidOid, nullptr, nullptr);
    arguments->args[0] = {ObjectIdGetDatum(sequence), false};
    const Datum last = pg_sequence_last_value(arguments);
    const int64 next = arguments->isnull ? 1 : DatumGetInt64(last) + 1;
    DirectFunctionCall2(setval_oid, ObjectIdGetDatum(sequence), Int64GetDatum(next));
    LockRelease(&turn, ExclusiveLock, false);
    return next;
  });
}

void record_history(const HistoryEntry& entry) {
  const Ledger history("history");
  const int64 id = next_serial_number();
  history.add({ObjectIdGetDatum(entry.table), Int64GetDatum(id),
               entry.data_timestamp != 0 ? TimestampTzGetDatum(entry.data_timestamp) : pg::Value(),
               TimestampTzGetDatum(entry.start_time), TimestampTzGetDatum(GetCurrentTimestamp()),
               pg::text_or_null(entry.action), pg::text_datum(entry.status),
               Int64GetDatum(entry.rows.inserted), Int64GetDatum(entry.rows.updated),
               Int64GetDatum(entry.rows.deleted), Int64GetDatum(entry.rows.batches),
               pg::text_or_null(entry.error_message), pg::text_or_null(entry.reason)});
  // Going through the entries costs as much as a small refresh, so it is done now and then. Tables that take
  // their numbers in turn would fall into step with a plain remainder.
  constexpr uint32 kEntriesPerTrim = 32;
  if (murmurhash32(id) % kEntriesPerTrim != 0 || !pg::try_lock(pg::Lock::Refresh, entry.table)) return;
  // The index gives the newest first.
  int64 seen = 0;
  history.read({entry.table}, [&](LedgerRow& row) {
    if (++seen > kHistoryLength) row.remove();
  });
  PG(CommandCounterIncrement());
}

void forget_history(Oid table) { Ledger("history").remove({table}); }

void copy_history(Oid from, Oid to) { Ledger("history").copy(from, to); }

}  // namespace pg_trickle::catalog
