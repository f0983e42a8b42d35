#include "pg_trickle/maintenance/vacuum.hpp"

#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::maintenance {
namespace {

bool is_full(const VacuumStmt& vacuum) {
  bool full = false;
  for (DefElem* option : pg::items<DefElem>(vacuum.options)) {
    if (std::string_view(option->defname) == "full") full = PG(defGetBoolean(option));
  }
  return full;
}

bool is_spared(Oid schema, std::string_view name, char kind) {
  return schema == pg::store_schema() && (kind == RELKIND_MATVIEW || capture::is_segment_name(name));
}

// A segment that a job has listed may be gone by now.
bool names_spared(const VacuumRelation* chosen) {
  const RangeVar* name = chosen->relation;
  if (name == nullptr) return false;
  const Oid schema = PG(name->schemaname != nullptr ? get_namespace_oid(name->schemaname, true)
                                                    : get_rel_namespace(RelnameGetRelid(name->relname)));
  return is_spared(schema, name->relname, PG(get_rel_relkind(get_relname_relid(name->relname, schema))));
}

// What the server would choose for the database's owner.
std::vector<VacuumRelation*> all_but_spared() {
  std::vector<VacuumRelation*> chosen;
  pg::scan(RelationRelationId, InvalidOid, {}, nullptr, [&](Relation, HeapTuple tuple) {
    const auto* table = pg::form<FormData_pg_class>(tuple);
    const bool has_rows = table->relkind == RELKIND_RELATION || table->relkind == RELKIND_MATVIEW ||
                          table->relkind == RELKIND_PARTITIONED_TABLE;
    if (has_rows && (!table->relisshared || PG(superuser())) &&
        !is_spared(table->relnamespace, NameStr(table->relname), table->relkind))
      chosen.push_back(PG(makeVacuumRelation(nullptr, table->oid, NIL)));
  });
  return chosen;
}

}  // namespace

VacuumStmt* without_segments(VacuumStmt* vacuum) {
  if (pg::store_schema() == InvalidOid || !is_full(*vacuum) ||
      (vacuum->rels == NIL && !PG(has_privs_of_role(GetUserId(), ROLE_PG_DATABASE_OWNER))))
    return vacuum;
  VacuumStmt* rest = pg::copy(vacuum);
  auto chosen = rest->rels != NIL ? pg::items<VacuumRelation>(rest->rels) : all_but_spared();
  std::erase_if(chosen, names_spared);
  rest->rels = pg::list_of(chosen);
  return chosen.empty() ? nullptr : rest;
}

}  // namespace pg_trickle::maintenance
