#include "pg_trickle/capture/registry.hpp"

#include "pg_trickle/capture/position.hpp"
#include "pg_trickle/pg/cache.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::capture {
namespace {

using catalog::Integers;

catalog::Ledger::Key key_of(SourceId source) { return {source.relid, source.only ? 1U : 0U}; }

Capture read(catalog::LedgerRow& row) {
  Capture capture{{DatumGetObjectId(row.datum()), DatumGetObjectId(row.datum()) != 0}};
  const Integers since = row.integers(4);
  for (size_t i = 0; i < since.size(); i += 4)
    capture.since[static_cast<int>(since[i])] = {since[i + 1], static_cast<CommandId>(since[i + 2]),
                                                 since[i + 3] != 0};
  capture.triggers = row.integers();
  const Integers segments = row.integers(3);
  for (size_t i = 0; i < segments.size(); i += 3)
    capture.segments.push_back({static_cast<Oid>(segments[i]), segments[i + 1], segments[i + 2]});
  capture.retired_bytes = DatumGetInt64(row.datum());
  return capture;
}

// Writers drop what they have cached when their segment's relcache entry goes. Invalidating the source
// would make the application plan its statements again.
void invalidate_writers(SourceId source) {
  Assert(pg::holds(pg::Lock::Capture, source.relid));
  PG(note_alteration(source.relid));
  const auto before = find_capture(source);
  // A writer that found no intake has no segment to be invalidated through.
  if (source == kIntake && (!before || before->active_segments().empty())) {
    const Oid registry = pg::store_relation("captures");
    PG(CacheInvalidateRelcacheByRelid(registry));
  }
  for (const Oid segment : before ? before->active_segments() : std::vector<Oid>{}) {
    if (PG(get_rel_relkind(segment)) != '\0') PG(CacheInvalidateRelcacheByRelid(segment));
  }
}

template <class Test>
bool all_started(const Capture& capture, const Columns& columns, Test test) {
  const auto passes = [&](int column) {
    return capture.since.contains(column) && test(capture.since.at(column));
  };
  return passes(0) && std::ranges::all_of(columns, passes);
}

}  // namespace

std::vector<Oid> Capture::active_segments() const {
  std::vector<Oid> active;
  for (const Segment& segment : segments) {
    if (segment.state == Segment::Active) active.push_back(segment.relid);
  }
  return active;
}

Oid Capture::active_segment(Oid table) const {
  Oid found = InvalidOid;
  for (const Oid segment : active_segments()) {
    if (found == InvalidOid || PG(get_rel_tablespace(segment) == get_rel_tablespace(table))) found = segment;
  }
  return found;
}

bool Capture::uses_trigger(Oid trigger) const {
  const auto found = std::ranges::lower_bound(triggers, trigger_stamp(trigger, 0));
  return found != triggers.end() && stamped_trigger(*found) == trigger;
}

bool Capture::records(const Columns& columns) const {
  return all_started(*this, columns, [](const Start&) { return true; });
}

bool Capture::is_valid(const Columns& columns) const {
  return all_started(*this, columns, [](const Start& start) { return start.valid; });
}

bool Capture::awaits_validation() const {
  return std::ranges::any_of(since, [](const auto& entry) { return !entry.second.valid; });
}

bool Capture::covers(const Columns& columns, const Frontier& frontier) const {
  return all_started(*this, columns, [&](const Start& start) {
    return start.valid && frontier.follows(start.transaction, start.command);
  });
}

std::optional<Capture> find_capture(SourceId source) {
  std::optional<Capture> found;
  catalog::Ledger("captures").find(key_of(source), [&](catalog::LedgerRow& row) { found = read(row); });
  return found;
}

bool try_find_capture(SourceId source, std::optional<Capture>& found) {
  found.reset();
  return catalog::Ledger("captures").try_find(key_of(source), [&](catalog::LedgerRow& row) {
    found = read(row);
  });
}

bool untouched_since(SourceId source, Snapshot snapshot) {
  return catalog::Ledger("captures").untouched_since(key_of(source), snapshot);
}

std::vector<Capture> all_captures() {
  std::vector<Capture> captures;
  catalog::Ledger("captures").read({}, [&](catalog::LedgerRow& row) { captures.push_back(read(row)); });
  std::erase_if(captures, [](const Capture& capture) { return capture.source == kIntake; });
  return captures;
}

void save(const Capture& capture) {
  Integers since;
  for (const auto& [column, start] : capture.since)
    since.insert(since.end(), {column, start.transaction, start.command, start.valid ? 1 : 0});
  Integers segments;
  for (const Segment& segment : capture.segments)
    segments.insert(segments.end(), {segment.relid, segment.state, segment.closed_by});
  invalidate_writers(capture.source);
  const catalog::Ledger::Key key = key_of(capture.source);
  catalog::Ledger("captures")
      .put(key, {ObjectIdGetDatum(key[0]), ObjectIdGetDatum(key[1]), catalog::integers_datum(since),
                 catalog::integers_datum(capture.triggers), catalog::integers_datum(segments),
                 Int64GetDatum(capture.retired_bytes)});
}

void forget(SourceId source) {
  invalidate_writers(source);
  catalog::Ledger("captures").remove(key_of(source));
}

std::vector<Oid> member_tables(SourceId source, LOCKMODE lock) {
  if (lock != NoLock) PG(LockRelationOid(source.relid, lock));
  if (PG(get_rel_relkind(source.relid)) == '\0') return {};
  if (source.only || !PG(has_subclass(source.relid))) return {source.relid};
  if (lock != NoLock) return pg::inheritors(source.relid, lock);
  static pg::Cache<Oid, std::vector<Oid>> trees;
  return trees.get(source.relid, [&](pg::Watch& watch) {
    std::vector<Oid> tables = pg::inheritors(source.relid, NoLock);
    for (const Oid table : tables) watch.relation(table);
    return tables;
  });
}

}  // namespace pg_trickle::capture
