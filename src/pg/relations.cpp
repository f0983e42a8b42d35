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

std::vector<Child> children(Oid parent) {
  std::vector<Child> found;
  scan(InheritsRelationId, InheritsParentIndexId, {parent}, nullptr, [&](Relation, HeapTuple tuple) {
    const auto* link = form<FormData_pg_inherits>(tuple);
    found.push_back({link->inhrelid, link->inhdetachpending});
  });
  std::ranges::sort(found, {}, &Child::table);
  return found;
}

std::vector<Oid> inheritors(Oid relid, LOCKMODE lock) {
  std::vector<Oid> tables{relid};
  std::set<Oid> seen{relid};
  for (size_t i = 0; i < tables.size(); ++i) {
    if (const CatalogRow<FormData_pg_class> parent(RELOID, tables[i]); !parent || !parent->relhassubclass)
      continue;
    for (const Child child : children(tables[i])) {
      if (!seen.insert(child.table).second || has_persistence(child.table, RELPERSISTENCE_TEMP)) continue;
      if (lock != NoLock) PG(LockRelationOid(child.table, lock));
      if (relation_owner(child.table) != InvalidOid) tables.push_back(child.table);
    }
  }
  return tables;
}

std::vector<Oid> indexes_of(Oid table) {
  const OpenRelation relation(table, AccessShareLock);
  return oids(PG(RelationGetIndexList(relation.get())));
}

bool may_have_rows(Oid table) {
  if (!PG(ConditionalLockRelationOid(table, AccessShareLock))) return true;
  // A standby has no file for an unlogged table.
  const bool readable =
      PG(get_rel_relkind(table)) == RELKIND_RELATION && !(is_unlogged(table) && RecoveryInProgress());
  bool has_pages = true;
  if (readable) {
    const OpenRelation relation(table, NoLock);
    has_pages = PG(RelationGetNumberOfBlocks(relation.get())) > 0;
  }
  PG(UnlockRelationOid(table, AccessShareLock));
  return has_pages;
}

bool is_unlogged(Oid relid) { return has_persistence(relid, RELPERSISTENCE_UNLOGGED); }

std::string tablespace_clause(Oid tablespace) {
  return tablespace == InvalidOid ? "" : " TABLESPACE " + quote_name(PG(get_tablespace_name(tablespace)));
}

void set_flag(Oid relid, bool FormData_pg_class::*flag) {
  // REINDEX CONCURRENTLY has yet to change or remove that row, and one of us would fail.
  if (PG(get_rel_relkind(relid) == RELKIND_INDEX && !get_index_isvalid(relid))) return;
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
