// Captures as rows of a ledger.
#include "pg_trickle/capture/capture.hpp"

namespace pg_trickle::capture {
namespace {

using catalog::Integers;

catalog::Ledger::Key key_of(SourceId source) { return {source.relid, source.only ? 1U : 0U}; }

Capture read(catalog::LedgerRow& row) {
  Capture capture{{DatumGetObjectId(row.datum()), DatumGetObjectId(row.datum()) != 0}};
  const Integers since = row.integers();
  for (size_t i = 0; i < since.size(); i += 2) capture.since[static_cast<int>(since[i])] = since[i + 1];
  capture.triggers = row.integers();
  capture.triggers_version = DatumGetInt64(row.datum());
  const Integers segments = row.integers();
  for (size_t i = 0; i < segments.size(); i += 2) {
    capture.segments.push_back({static_cast<Oid>(segments[i]), segments[i + 1]});
  }
  capture.retired_bytes = DatumGetInt64(row.datum());
  return capture;
}

// Writers drop what they have cached when their segment's relcache entry goes. Invalidating the source
// would make the application plan its statements again.
void tell_writers(SourceId source) {
  const auto before = find_capture(source);
  const Oid segment = before ? before->active_segment() : InvalidOid;
  if (PG(get_rel_relkind(segment)) != '\0') PG(CacheInvalidateRelcacheByRelid(segment));
}

}  // namespace

Oid Capture::active_segment() const {
  const auto active = std::ranges::find(segments, Segment::Active, &Segment::state);
  return active != segments.end() ? active->relid : InvalidOid;
}

bool Capture::has(const Columns& columns) const {
  return since.contains(0) &&
         std::ranges::all_of(columns, [&](int column) { return since.contains(column); });
}

bool Capture::covers(const Columns& columns, const Frontier& frontier) const {
  const auto covered = [&](int column) {
    return frontier.sees(since.at(column)) || frontier.taken_by(since.at(column));
  };
  return has(columns) && covered(0) && std::ranges::all_of(columns, covered);
}

std::optional<Capture> find_capture(SourceId source) {
  std::optional<Capture> found;
  catalog::Ledger("captures").read(key_of(source), [&](catalog::LedgerRow& row) { found = read(row); });
  return found;
}

std::vector<Capture> all_captures() {
  std::vector<Capture> captures;
  catalog::Ledger("captures").read({}, [&](catalog::LedgerRow& row) { captures.push_back(read(row)); });
  return captures;
}

void save(const Capture& capture) {
  Integers since;
  for (const auto& [column, transaction] : capture.since) since.insert(since.end(), {column, transaction});
  Integers segments;
  for (const Segment& segment : capture.segments)
    segments.insert(segments.end(), {segment.relid, segment.state});
  tell_writers(capture.source);
  const catalog::Ledger::Key key = key_of(capture.source);
  catalog::Ledger("captures")
      .put(key, {ObjectIdGetDatum(key[0]), ObjectIdGetDatum(key[1]), catalog::integers_datum(since),
                 catalog::integers_datum(capture.triggers), Int64GetDatum(capture.triggers_version),
                 catalog::integers_datum(segments), Int64GetDatum(capture.retired_bytes)});
}

void forget(SourceId source) {
  tell_writers(source);
  catalog::Ledger("captures").remove(key_of(source));
}

}  // namespace pg_trickle::capture
