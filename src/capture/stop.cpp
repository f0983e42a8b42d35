#include "pg_trickle/capture/stop.hpp"

#include <sys/statvfs.h>

#include <charconv>

#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/position.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/pg/store.hpp"

extern "C" {
#include <catalog/pg_description.h>
}

namespace pg_trickle::capture {
namespace {

// Long enough for a ledger to be rewritten, which then costs no rebuild.
constexpr int kStoreTimeoutMs = 100;

// Unless it is set, the reserve is an eighth of a small file system.
constexpr int64 kUsualReserve = int64{64} << 20;
constexpr int64 kReservesPerFileSystem = 8;
// A backend asks again after this long, or when it has written this share of what was spare.
constexpr int64 kSpaceKnownFor = USECS_PER_SEC / 50;
constexpr int64 kClaimsPerSpare = 256;

std::string note_for(SourceId source) {
  return fmt::format("stopped capturing {} for reason ", source.code());
}

// SnapshotSelf shows a statement the note that it has just made.
void each_note(SourceId source, const std::function<void(Relation, HeapTuple, catalog::Gap::Cause)>& visit) {
  pg::scan(DescriptionRelationId, DescriptionObjIndexId, {pg::store_schema(), NamespaceRelationId},
           SnapshotSelf, [&](Relation notes, HeapTuple tuple) {
             if (pg::form<FormData_pg_description>(tuple)->objsubid >= 0) return;
             const std::string note =
                 pg::text_of(pg::field_of(notes, tuple, Anum_pg_description_description).value_or(0));
             const std::string prefix = note_for(source);
             if (!note.starts_with(prefix)) return;
             int32 cause = 0;
             std::from_chars(note.data() + prefix.size(), note.data() + note.size(), cause);
             visit(notes, tuple, static_cast<catalog::Gap::Cause>(cause));
           });
}

// Beyond the reserve. Where the system cannot tell, there is no limit.
int64 spare_bytes(Oid tablespace) {
  // Printing the path would be most of the work.
  static std::optional<Oid> last;
  static std::array<char, MAXPGPATH> directory;
  if (last != tablespace) {
    char* path = GetDatabasePath(MyDatabaseId, tablespace != InvalidOid ? tablespace : MyDatabaseTableSpace);
    strlcpy(directory.data(), path, directory.size());
    pfree(path);
    last = tablespace;
  }
  struct statvfs disk {};
  const bool known = statvfs(directory.data(), &disk) == 0 && disk.f_blocks > 0;
  if (!known) return PG_INT64_MAX;
  const int64 chosen = pg::settings().min_free_space_mb;
  const auto size = static_cast<int64>(disk.f_blocks * disk.f_frsize);
  return static_cast<int64>(disk.f_bavail * disk.f_frsize) -
         (chosen >= 0 ? chosen << 20 : std::min(kUsualReserve, size / kReservesPerFileSystem));
}

}  // namespace

void stop(SourceId source, catalog::Gap::Cause cause) {
  PG(note_alteration(source.relid));
  if (find_stop(source)) return;
  const pg::UseSnapshot at_commit_too(PG(GetLatestSnapshot()));
  const pg::OpenRelation notes(DescriptionRelationId, RowExclusiveLock);
  // Writers would wait for each other over equal keys.
  const auto column = static_cast<int32>(PG(GetNewObjectId()) | static_cast<Oid>(PG_INT32_MIN));
  HeapTuple note = pg::form_tuple(
      notes->rd_att, {ObjectIdGetDatum(pg::store_schema()), ObjectIdGetDatum(NamespaceRelationId),
                      Int32GetDatum(column), pg::text_datum(note_for(source) + std::to_string(cause))});
  PG(CatalogTupleInsert(notes.get(), note));
}

std::optional<catalog::Gap::Cause> find_stop(SourceId source) {
  std::optional<catalog::Gap::Cause> found;
  each_note(source, [&](Relation, HeapTuple, catalog::Gap::Cause cause) { found = cause; });
  return found;
}

void clear_stops(SourceId source) {
  Assert(pg::holds(pg::Lock::Capture, source.relid));
  PG(CommandCounterIncrement());
  each_note(source, [](Relation notes, HeapTuple note, catalog::Gap::Cause) {
    PG(LockRelationOid(DescriptionRelationId, RowExclusiveLock));
    PG(CatalogTupleDelete(notes, &note->t_self));
  });
}

bool try_or_stop(SourceId source, const std::function<bool()>& attempt) {
  if (attempt() || (!find_stop(source) && pg::poll(pg::in_milliseconds(kStoreTimeoutMs), attempt)))
    return true;
  stop(source, catalog::Gap::StoreLocked);
  return false;
}

bool has_free_space(Oid tablespace) { return PG(spare_bytes(tablespace)) >= 0; }

[[gnu::hot]] bool claim_space(Oid tablespace, int64 bytes) {
  static struct {
    Oid tablespace;
    TimestampTz until;
    int64 bytes;
  } granted;
  const TimestampTz now = time_in_transaction();
  granted.bytes -= bytes;
  if (granted.tablespace == tablespace && now < granted.until && granted.bytes > 0) return true;
  const int64 spare = spare_bytes(tablespace) - bytes;
  granted = {tablespace, now + kSpaceKnownFor, spare / kClaimsPerSpare};
  return spare >= 0;
}

}  // namespace pg_trickle::capture
