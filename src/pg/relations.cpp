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
  for (const auto& link : forms<FormData_pg_inherits>(InheritsRelationId, InheritsParentIndexId, {parent}))
    found.push_back({link.inhrelid, link.inhdetachpending});
  std::ranges::sort(found, {}, &Child::table);
  return found;
}

std::vector<Oid> inheritors(Oid relid, LOCKMODE lock) {
  std::vector<Oid> tables{relid};
  std::set<Oid> seen{relid};
  for (size_t i = 0; i < tables.size(); ++i) {
    if (!has_flag(tables[i], &FormData_pg_class::relhassubclass)) continue;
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

void update_class(Oid relid, const std::function<void(FormData_pg_class&)>& change) {
  HeapTuple row = PG(SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(relid)));
  change(*form<FormData_pg_class>(row));
  const OpenRelation catalog(RelationRelationId, RowExclusiveLock);
  PG(CatalogTupleUpdate(catalog.get(), &row->t_self, row));
  PG(CommandCounterIncrement());
}

bool has_flag(Oid relid, bool FormData_pg_class::*flag) {
  const CatalogRow<FormData_pg_class> row(RELOID, relid);
  return row && row.operator->()->*flag;
}

void set_flag(Oid relid, bool FormData_pg_class::*flag) {
  // REINDEX CONCURRENTLY has yet to change or remove that row, and one of us would fail.
  if (PG(get_rel_relkind(relid) == RELKIND_INDEX && !get_index_isvalid(relid))) return;
  if (!has_flag(relid, flag)) update_class(relid, [&](FormData_pg_class& row) { row.*flag = true; });
}

Oid relation_owner(Oid relid) {
  const CatalogRow<FormData_pg_class> relation(RELOID, relid);
  return relation ? relation->relowner : InvalidOid;
}

std::set<Oid> with_ancestors(Oid table) {
  std::set<Oid> found{table};
  for (const auto& link : forms<FormData_pg_inherits>(InheritsRelationId, InheritsRelidSeqnoIndexId, {table}))
    found.merge(with_ancestors(link.inhparent));
  return found;
}

}  // namespace pg_trickle::pg
