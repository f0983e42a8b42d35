// Changes the view that holds a stream table's query, in place.
#include "pg_trickle/pg/internals.hpp"

#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::pg {
namespace {

// No DDL does this for a view. It raises errors the server's way.
void retype_view_column(Relation attributes, Oid view, const TargetEntry& entry) {
  HeapTuple row = SearchSysCacheCopyAttNum(view, entry.resno);
  auto* column = form<FormData_pg_attribute>(row);
  column->atttypid = exprType(node(entry.expr));
  column->atttypmod = exprTypmod(node(entry.expr));
  column->attcollation = exprCollation(node(entry.expr));
  column->attstorage = get_typstorage(column->atttypid);
  get_typlenbyvalalign(column->atttypid, &column->attlen, &column->attbyval, &column->attalign);
  CatalogTupleUpdate(attributes, &row->t_self, row);
  const ObjectAddress dependant{RelationRelationId, view, entry.resno};
  for (const ObjectAddress& needed : {ObjectAddress{TypeRelationId, column->atttypid, 0},
                                      ObjectAddress{CollationRelationId, column->attcollation, 0}}) {
    if (needed.objectId != InvalidOid) recordDependencyOn(&dependant, &needed, DEPENDENCY_NORMAL);
  }
}

}  // namespace

void replace_view_query(Oid view, Query* query) {
  const RunAs owner(store_owner());
  PG(LockRelationOid(view, AccessExclusiveLock));
  for (const Oid catalog : {TypeRelationId, CollationRelationId})
    PG(deleteDependencyRecordsForClass(RelationRelationId, view, catalog, DEPENDENCY_NORMAL));
  const OpenRelation attributes(AttributeRelationId, RowExclusiveLock);
  for (const TargetEntry* entry : items<TargetEntry>(query->targetList)) {
    if (!entry->resjunk) PG(retype_view_column(attributes.get(), view, *entry));
  }
  PG(CommandCounterIncrement());
  Query* stored = copy(query);
  PG(StoreViewQuery(view, stored, true));
  PG(CommandCounterIncrement());
}

}  // namespace pg_trickle::pg
