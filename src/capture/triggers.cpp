#include "pg_trickle/capture/triggers.hpp"

#include <bit>
#include <charconv>

#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::capture {
namespace {

struct Kind {
  const char* name;
  int16 type;
  char enabled;
  bool conditional;
};

// None has a transition table, which would copy whole rows and spill them. Logical replication runs a
// statement for each row, and could only lose by compiling a condition for it.
constexpr std::array<Kind, 4> kKinds{
    {{"truncate", TRIGGER_TYPE_TRUNCATE, TRIGGER_FIRES_ALWAYS, false},
     {"change", TRIGGER_TYPE_ROW | TRIGGER_TYPE_UPDATE | TRIGGER_TYPE_DELETE, TRIGGER_FIRES_ALWAYS, false},
     {"insert", TRIGGER_TYPE_ROW | TRIGGER_TYPE_INSERT, TRIGGER_FIRES_ON_ORIGIN, true},
     {"replica", TRIGGER_TYPE_ROW | TRIGGER_TYPE_INSERT, TRIGGER_FIRES_ON_REPLICA, false}}};

// A trigger that the source needs, and what the catalog has of it.
struct Placement {
  Oid table;
  const Kind* kind;
  std::string name;
  Oid oid = InvalidOid;
  bool enabled = false;
  int64 stamp = 0;
};

// Reads the catalog and not the tables, so that it needs no lock. Anyone may take a name, so ours end in
// their OID.
std::vector<Placement> placements(SourceId source, const std::vector<Oid>& tables) {
  std::vector<Placement> wanted;
  for (const Oid table : tables) {
    const size_t first = wanted.size();
    for (const Kind& kind :
         std::span(kKinds).first(PG(get_rel_relkind(table)) == RELKIND_RELATION ? kKinds.size() : 1))
      wanted.push_back({table, &kind, fmt::format("{}{}_{}_", kTriggerPrefix, source.code(), kind.name)});
    pg::scan(TriggerRelationId, TriggerRelidNameIndexId, {table}, nullptr, [&](Relation, HeapTuple tuple) {
      const auto* trigger = pg::form<FormData_pg_trigger>(tuple);
      for (Placement& placement : std::span(wanted).subspan(first)) {
        if (!trigger->tgisinternal ||
            NameStr(trigger->tgname) != placement.name + std::to_string(trigger->oid))
          continue;
        placement.oid = trigger->oid;
        placement.enabled = trigger->tgenabled == placement.kind->enabled;
        placement.stamp = trigger_stamp(trigger->oid, HeapTupleHeaderGetRawXmin(tuple->t_data));
      }
    });
  }
  return wanted;
}

std::vector<Placement> placements(SourceId source) {
  return placements(source, member_tables(source, NoLock));
}

// In order, with 0 for a trigger that is missing or switched.
catalog::Integers stamps_of(const std::vector<Placement>& placed) {
  catalog::Integers stamps;
  for (const Placement& placement : placed) stamps.push_back(placement.enabled ? placement.stamp : 0);
  std::ranges::sort(stamps);
  return stamps;
}

catalog::Integers wanted_stamps(SourceId source) {
  static pg::Cache<SourceId, catalog::Integers> stamps;
  return stamps.get(source, [&](pg::Watch& watch) {
    const std::vector<Placement> wanted = placements(source);
    watch.relation(source.relid);
    for (const Placement& placement : wanted) watch.relation(placement.table);
    return stamps_of(wanted);
  });
}

// WHEN (capture_insert(address, NEW.ctid))
Datum insert_condition(TriggerAddress address) {
  const Oid function = pg::store_function("capture_insert");
  return pg::call([&] {
    List* arguments = lappend(
        NIL, makeConst(INT8OID, -1, InvalidOid, sizeof address, std::bit_cast<Datum>(address), false, true));
    arguments = lappend(arguments,
                        makeVar(PRS2_NEW_VARNO, SelfItemPointerAttributeNumber, TIDOID, -1, InvalidOid, 0));
    return CStringGetTextDatum(
        nodeToString(makeFuncExpr(function, BOOLOID, arguments, InvalidOid, InvalidOid, kConditionForm)));
  });
}

// CREATE TRIGGER would lock writers out.
void create_trigger(const Placement& placement) {
  const Oid function = pg::store_function("capture");
  const pg::OpenRelation catalog(TriggerRelationId, RowExclusiveLock);
  const Oid oid = PG(GetNewOidWithIndex(catalog.get(), TriggerOidIndexId, Anum_pg_trigger_oid));
  NameData name;
  namestrcpy(&name, (placement.name + std::to_string(oid)).c_str());
  std::vector<pg::Value> row(Natts_pg_trigger, Datum{0});
  for (const auto& [column, value] : std::initializer_list<std::pair<int, pg::Value>>{
           {Anum_pg_trigger_oid, ObjectIdGetDatum(oid)},
           {Anum_pg_trigger_tgrelid, ObjectIdGetDatum(placement.table)},
           {Anum_pg_trigger_tgname, NameGetDatum(&name)},
           {Anum_pg_trigger_tgfoid, ObjectIdGetDatum(function)},
           {Anum_pg_trigger_tgtype, Int16GetDatum(placement.kind->type)},
           {Anum_pg_trigger_tgenabled, CharGetDatum(placement.kind->enabled)},
           {Anum_pg_trigger_tgisinternal, BoolGetDatum(true)},
           {Anum_pg_trigger_tgattr, PointerGetDatum(PG(buildint2vector(nullptr, 0)))},
           {Anum_pg_trigger_tgargs, pg::text_datum("")},
           {Anum_pg_trigger_tgqual,
            placement.kind->conditional ? insert_condition({placement.table, oid}) : pg::Value()},
           {Anum_pg_trigger_tgoldtable, std::nullopt},
           {Anum_pg_trigger_tgnewtable, std::nullopt}}) {
    row[column - 1] = value;
  }
  HeapTuple tuple = pg::form_tuple(catalog->rd_att, row);
  PG(CatalogTupleInsert(catalog.get(), tuple));
  // Automatic on the function too: a leftover trigger must not stand in the way of DROP EXTENSION.
  const ObjectAddress trigger{TriggerRelationId, oid, 0};
  for (const ObjectAddress& needed :
       {ObjectAddress{RelationRelationId, placement.table, 0}, {ProcedureRelationId, function, 0}})
    PG(recordDependencyOn(&trigger, &needed, DEPENDENCY_AUTO));
  pg::set_flag(placement.table, &FormData_pg_class::relhastriggers);
}

void enable_trigger(const Placement& placement) {
  pg::scan(TriggerRelationId, TriggerOidIndexId, {placement.oid}, nullptr,
           [&](Relation catalog, HeapTuple tuple) {
             HeapTuple changed = PG(heap_copytuple(tuple));
             pg::form<FormData_pg_trigger>(changed)->tgenabled = placement.kind->enabled;
             PG(CatalogTupleUpdate(catalog, &changed->t_self, changed));
           });
}

// DROP TRIGGER would lock everyone out, and cancel readers on a standby.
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

bool triggers_in_place(const Capture& capture) {
  const catalog::Integers wanted = wanted_stamps(capture.source);
  return !wanted.empty() && std::ranges::includes(capture.triggers, wanted);
}

std::vector<Oid> tables_lacking_triggers(const Capture& capture) {
  std::set<Oid> tables;
  for (const Placement& placement : placements(capture.source)) {
    if (!placement.enabled || !capture.uses_trigger(placement.oid)) tables.insert(placement.table);
  }
  return {tables.begin(), tables.end()};
}

void place_triggers(Capture& capture) {
  capture.triggers.clear();
  add_triggers(capture, member_tables(capture.source, NoLock));
}

void add_triggers(Capture& capture, const std::vector<Oid>& tables) {
  release_triggers(capture, tables);
  for (const Placement& placement : placements(capture.source, tables)) {
    if (placement.enabled) continue;
    Assert(pg::holds_lock(placement.table, ShareUpdateExclusiveLock));
    placement.oid == InvalidOid ? create_trigger(placement) : enable_trigger(placement);
    PG(CacheInvalidateRelcacheByRelid(placement.table));
  }
  PG(CommandCounterIncrement());
  const catalog::Integers added = stamps_of(placements(capture.source, tables));
  const auto first = capture.triggers.insert(capture.triggers.end(), added.begin(), added.end());
  std::ranges::inplace_merge(capture.triggers, first);
}

void release_triggers(Capture& capture, const std::vector<Oid>& tables) {
  if (capture.triggers.empty()) return;
  std::set<Oid> released;
  for (const Placement& placement : placements(capture.source, tables)) released.insert(placement.oid);
  std::erase_if(capture.triggers, [&](int64 stamp) { return released.contains(stamped_trigger(stamp)); });
}

bool release_spare_triggers(Capture& capture) {
  catalog::Integers wanted = wanted_stamps(capture.source);
  if (wanted.size() >= capture.triggers.size() || !std::ranges::includes(capture.triggers, wanted))
    return false;
  capture.triggers = std::move(wanted);
  return true;
}

void drop_unused_triggers() {
  std::set<Oid> unused;
  for (const auto& use : pg::dependants_of(ProcedureRelationId, pg::store_function("capture"))) {
    if (use.classid == TriggerRelationId) unused.insert(use.objid);
  }
  const auto spare_those_in_use = [&] {
    for (const Capture& capture : unused.empty() ? std::vector<Capture>{} : all_captures()) {
      for (const int64 stamp : capture.triggers) unused.erase(stamped_trigger(stamp));
    }
  };
  spare_those_in_use();
  std::erase_if(unused, [](Oid trigger) {
    const auto found = pg::forms<FormData_pg_trigger>(TriggerRelationId, TriggerOidIndexId, {trigger});
    return found.empty() || !PG(ConditionalLockRelationOid(found[0].tgrelid, ShareUpdateExclusiveLock));
  });
  // Someone may have taken one back into use before we had its table locked.
  spare_those_in_use();
  std::ranges::for_each(unused, drop_trigger);
}

}  // namespace pg_trickle::capture
