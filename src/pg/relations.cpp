#include "pg_trickle/pg/relations.hpp"

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::pg {
namespace {

bool has_persistence(Oid relid, char persistence) {
  const CatalogRow<FormData_pg_class> relation(RELOID, relid);
  return relation && relation->relpersistence == persistence;
}

}  // namespace

std::vector<Oid> inheritors(Oid relid, LOCKMODE lock) {
  std::vector<Oid> tables = oids(PG(find_all_inheritors(relid, lock, nullptr)));
  std::erase_if(tables, [](Oid table) { return has_persistence(table, RELPERSISTENCE_TEMP); });
  return tables;
}

std::vector<Oid> indexes_of(Oid table) {
  const OpenRelation relation(table, AccessShareLock);
  return oids(PG(RelationGetIndexList(relation.get())));
}

bool is_unlogged(Oid relid) { return has_persistence(relid, RELPERSISTENCE_UNLOGGED); }

std::string tablespace_clause(Oid tablespace) {
  return tablespace == InvalidOid ? "" : " TABLESPACE " + quote_name(PG(get_tablespace_name(tablespace)));
}

void set_flag(Oid relid, bool FormData_pg_class::*flag) {
  HeapTuple row = PG(SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(relid)));
  if (std::exchange(form<FormData_pg_class>(row)->*flag, true)) return;
  const OpenRelation catalog(RelationRelationId, RowExclusiveLock);
  PG(CatalogTupleUpdate(catalog.get(), &row->t_self, row));
  PG(CommandCounterIncrement());
}

Oid relation_owner(Oid relid) {
  const CatalogRow<FormData_pg_class> relation(RELOID, relid);
  return relation ? relation->relowner : InvalidOid;
}

std::set<Oid> with_ancestors(Oid table) {
  std::set<Oid> found{table};
  scan(InheritsRelationId, InheritsRelidSeqnoIndexId, {table}, nullptr, [&](Relation, HeapTuple tuple) {
    found.merge(with_ancestors(form<FormData_pg_inherits>(tuple)->inhparent));
  });
  return found;
}

}  // namespace pg_trickle::pg
