// Which triggers a source needs, and whether it has them.
#include <charconv>

#include "pg_trickle/capture/capture.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::capture {
namespace {

constexpr int16 kRowInsert = TRIGGER_TYPE_ROW | TRIGGER_TYPE_INSERT;
constexpr int16 kRowChange = TRIGGER_TYPE_ROW | TRIGGER_TYPE_UPDATE | TRIGGER_TYPE_DELETE;
constexpr int16 kAnyRowWrite = kRowInsert | kRowChange;

struct Placement {
  Oid table;
  int16 type;
  char enabled;
};

struct Found {
  Oid oid = InvalidOid;
  char enabled = 0;
  uint64 version = 0;
};

Oid capture_function() {
  return PG(LookupFuncName(
      lappend(lappend(NIL, makeString(pstrdup(pg::kStoreSchema))), makeString(pstrdup("capture"))), 0,
      nullptr, false));
}

// COPY cannot take writer.cpp's shortcut, and a transition table costs it less than a queue of row triggers.
// But a statement trigger serves only a table that stands alone: in a tree it misses writes made through
// another member. And logical replication fires none, while its initial sync fires both kinds.
std::vector<Placement> placements(SourceId source) {
  const std::vector<Oid> members = member_tables(source, NoLock);
  const bool alone = !source.only && !PG(has_superclass(source.relid)) && members.size() == 1;
  std::vector<Placement> wanted;
  for (const Oid table : members) {
    wanted.push_back({table, TRIGGER_TYPE_TRUNCATE, TRIGGER_FIRES_ALWAYS});
    if (PG(get_rel_relkind(table)) != RELKIND_RELATION) continue;
    wanted.push_back({table, alone ? kRowChange : kAnyRowWrite, TRIGGER_FIRES_ALWAYS});
    if (!alone) continue;
    wanted.push_back({table, TRIGGER_TYPE_INSERT, TRIGGER_FIRES_ON_ORIGIN});
    wanted.push_back({table, kRowInsert, TRIGGER_FIRES_ON_REPLICA});
  }
  return wanted;
}

// The server appends the trigger's OID.
std::string name_prefix(SourceId source) { return fmt::format("{}{}", kTriggerPrefix, source.code()); }

// Reads the catalog and not the table, so that it needs no lock.
Found find_trigger(SourceId source, const Placement& placement) {
  Found found;
  const std::string prefix = name_prefix(source) + "_";
  pg::scan(TriggerRelationId, TriggerRelidNameIndexId, {placement.table}, nullptr,
           [&](Relation, HeapTuple tuple) {
             const auto* trigger = pg::form<FormData_pg_trigger>(tuple);
             if (trigger->tgisinternal && trigger->tgtype == placement.type &&
                 std::string_view(NameStr(trigger->tgname)).starts_with(prefix)) {
               found = {trigger->oid, trigger->tgenabled,
                        hash_bytes_uint32_extended(HeapTupleHeaderGetRawXmin(tuple->t_data), trigger->oid)};
             }
           });
  return found;
}

// Nothing if a trigger is missing or switched.
std::optional<int64> survey(SourceId source, catalog::Integers& triggers) {
  uint64 version = 0;
  for (const Placement& placement : placements(source)) {
    const Found found = find_trigger(source, placement);
    if (found.enabled != placement.enabled) return std::nullopt;
    version += found.version;
    triggers.push_back(found.oid);
  }
  return static_cast<int64>(version);
}

void create_trigger(SourceId source, const Placement& placement) {
  const std::string name = name_prefix(source);
  const Oid function = capture_function();
  pg::call([&] {
    CreateTrigStmt* statement = makeNode(CreateTrigStmt);
    statement->trigname = pstrdup(name.c_str());
    statement->row = TRIGGER_FOR_ROW(placement.type) != 0;
    statement->timing = TRIGGER_TYPE_AFTER;
    statement->events = static_cast<int16>(placement.type & ~TRIGGER_TYPE_ROW);
    if (placement.type == TRIGGER_TYPE_INSERT) {
      TriggerTransition* transition = makeNode(TriggerTransition);
      transition->name = pstrdup("new_rows");
      transition->isNew = transition->isTable = true;
      statement->transitionRels = lappend(NIL, transition);
    }
    const ObjectAddress trigger =
        CreateTriggerFiringOn(statement, nullptr, placement.table, InvalidOid, InvalidOid, InvalidOid,
                              function, InvalidOid, nullptr, true, false, placement.enabled);
    // A leftover trigger must not stand in the way of DROP EXTENSION.
    const ObjectAddress called{ProcedureRelationId, function, 0};
    recordDependencyOn(&trigger, &called, DEPENDENCY_AUTO);
    CommandCounterIncrement();
  });
}

void switch_trigger(Oid trigger, const Placement& placement) {
  pg::scan(TriggerRelationId, TriggerOidIndexId, {trigger}, nullptr, [&](Relation catalog, HeapTuple tuple) {
    HeapTuple changed = PG(heap_copytuple(tuple));
    pg::form<FormData_pg_trigger>(changed)->tgenabled = placement.enabled;
    PG(CatalogTupleUpdate(catalog, &changed->t_self, changed));
  });
  PG(CacheInvalidateRelcacheByRelid(placement.table));
  PG(CommandCounterIncrement());
}

// DROP TRIGGER would lock readers out as well, and cancel those on a standby. Only writers use our triggers.
void drop_trigger(Oid trigger) {
  pg::scan(TriggerRelationId, TriggerOidIndexId, {trigger}, nullptr, [&](Relation catalog, HeapTuple tuple) {
    PG(CatalogTupleDelete(catalog, &tuple->t_self));
    PG(CacheInvalidateRelcacheByRelid(pg::form<FormData_pg_trigger>(tuple)->tgrelid));
  });
  PG(deleteDependencyRecordsFor(TriggerRelationId, trigger, false));
  PG(CommandCounterIncrement());
}

}  // namespace

// A trigger that someone has renamed is for no source.
SourceId source_named_in(std::string_view trigger_name) {
  int64 code = 0;
  if (trigger_name.starts_with(kTriggerPrefix))
    std::from_chars(trigger_name.begin() + kTriggerPrefix.size(), trigger_name.end(), code);
  return SourceId::from_code(code);
}

std::vector<Oid> member_tables(SourceId source, LOCKMODE lock) {
  if (lock != NoLock) PG(LockRelationOid(source.relid, lock));
  if (PG(get_rel_relkind(source.relid)) == '\0') return {};
  if (source.only || !PG(has_subclass(source.relid))) return {source.relid};
  return pg::oids(PG(find_all_inheritors(source.relid, lock, nullptr)));
}

bool triggers_in_place(const Capture& capture) {
  // By the triggers' version, which says which source they are for.
  static auto* confirmed = new std::set<int64>;
  static uint64 confirmed_for = 0;
  const uint64 now = pg::catalog_changes();
  if (std::exchange(confirmed_for, now) != now) confirmed->clear();
  if (confirmed->contains(capture.triggers_version)) return true;
  catalog::Integers triggers;
  if (survey(capture.source, triggers) != capture.triggers_version) return false;
  confirmed->insert(capture.triggers_version);
  return true;
}

void place_triggers(Capture& capture) {
  for (const Placement& placement : placements(capture.source)) {
    const Found found = find_trigger(capture.source, placement);
    if (found.oid == InvalidOid) {
      create_trigger(capture.source, placement);
    } else if (found.enabled != placement.enabled) {
      switch_trigger(found.oid, placement);
    }
  }
  capture.triggers.clear();
  capture.triggers_version = survey(capture.source, capture.triggers).value_or(0);
}

bool drop_stray_triggers() {
  std::set<Oid> strays;
  pg::scan(DependRelationId, DependReferenceIndexId, {ProcedureRelationId, capture_function()}, nullptr,
           [&](Relation, HeapTuple tuple) {
             const auto* dependency = pg::form<FormData_pg_depend>(tuple);
             if (dependency->classid == TriggerRelationId) strays.insert(dependency->objid);
           });
  const auto spare_those_in_use = [&] {
    for (const Capture& capture : all_captures()) {
      for (const int64 trigger : capture.triggers) strays.erase(static_cast<Oid>(trigger));
    }
  };
  spare_those_in_use();
  std::map<Oid, Oid> unlocked_tables;
  for (const Oid trigger : strays) {
    pg::scan(TriggerRelationId, TriggerOidIndexId, {trigger}, nullptr, [&](Relation, HeapTuple tuple) {
      const Oid table = pg::form<FormData_pg_trigger>(tuple)->tgrelid;
      if (!PG(ConditionalLockRelationOid(table, ShareRowExclusiveLock))) unlocked_tables[trigger] = table;
    });
  }
  // Someone may have taken one back into use before we had its table locked.
  if (!strays.empty()) spare_those_in_use();
  for (const Oid trigger : strays) {
    if (!unlocked_tables.contains(trigger)) drop_trigger(trigger);
  }
  return unlocked_tables.empty();
}

}  // namespace pg_trickle::capture
