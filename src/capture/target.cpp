#include "pg_trickle/capture/target.hpp"

#include <unordered_map>

#include "pg_trickle/capture/record.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/capture/stop.hpp"
#include "pg_trickle/capture/triggers.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::capture {
namespace {

// By trigger. Recorders refer to their target, so unlike those of a pg::Cache, entries are reloaded in place.
std::unordered_map<Oid, Target> targets;

void describe_fields(Target& target, const Capture& capture, TupleDesc columns) {
  std::vector<int> attnums;
  for (const auto& entry : capture.since) {
    const auto attnum = static_cast<AttrNumber>(entry.first);
    const char* name = attnum > 0 ? PG(get_attname(target.source.relid, attnum, true)) : nullptr;
    const int local = name != nullptr ? PG(get_attnum(target.table, name)) : 0;
    if (local <= 0) continue;
    const auto* column = TupleDescAttr(columns, local - 1);
    target.fields.push_back({local - 1, column->attlen, column->attbyval});
    target.width = std::max(target.width, local);
    attnums.push_back(attnum);
  }
  target.layout = encode_columns(attnums);
  if (target.table != target.source.relid) target.layout += encode_table(target.table);
}

void load(Target& target, const Trigger& trigger, Relation table) {
  pg::Watch watch;
  target = {.source = source_named_in(trigger.tgname), .table = RelationGetRelid(table)};
  target.ours = PG(get_func_namespace(trigger.tgfoid)) == pg::store_schema();
  std::optional<Capture> capture;
  if (target.ours) try_or_stop(target.source, [&] { return try_find_capture(target.source, capture); });
  // Invalidations come through the segment, so a writer without one must look each time.
  if (!capture) return;
  target.segment = capture->active_segment(target.table);
  target.beside_intake = storage_of(target.segment) == kIntakeStorage;
  target.retired_bytes = capture->retired_bytes;
  target.capturing = capture->records({}) && capture->uses_trigger(trigger.tgoid);
  describe_fields(target, *capture, table->rd_att);
  for (const Oid relid : {target.source.relid, target.table, target.segment}) watch.relation(relid);
  target.watch = std::move(watch);
}

}  // namespace

[[gnu::hot]] Target& target_of(const Trigger& trigger, Relation table) {
  Target& target = targets[trigger.tgoid];
  if (!target.is_current()) load(target, trigger, table);
  return target;
}

}  // namespace pg_trickle::capture
