#include "pg_trickle/api/view_to_table.hpp"

#include "pg_trickle/pg/nodes.hpp"

extern "C" {
#include <catalog/toasting.h>
#include <rewrite/rewriteSupport.h>
}

namespace pg_trickle::api {
namespace {

void update_class(Oid relid, const std::function<void(FormData_pg_class&)>& change) {
  HeapTuple row = PG(SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(relid)));
  change(*pg::form<FormData_pg_class>(row));
  const pg::OpenRelation catalog(RelationRelationId, RowExclusiveLock);
  PG(CatalogTupleUpdate(catalog.get(), &row->t_self, row));
  PG(CommandCounterIncrement());
}

void drop_select_rule(Oid view) {
  const ObjectAddress rule{RewriteRelationId, PG(get_rewrite_oid(view, ViewSelectRuleName, false)), 0};
  PG(deleteDependencyRecordsFor(rule.classId, rule.objectId, false));
  PG(CommandCounterIncrement());
  PG(performDeletion(&rule, DROP_RESTRICT, PERFORM_DELETION_INTERNAL));
  PG(CommandCounterIncrement());
}

void add_system_columns(Oid table) {
  std::vector<FormData_pg_attribute*> columns;
  for (AttrNumber number = -1; number > FirstLowInvalidHeapAttributeNumber; --number)
    columns.push_back(const_cast<FormData_pg_attribute*>(PG(SystemAttributeDefinition(number))));
  TupleDesc description = PG(CreateTupleDesc(static_cast<int>(columns.size()), columns.data()));
  for (size_t i = 0; i < columns.size(); ++i) TupleDescAttr(description, i)->attnum = columns[i]->attnum;
  const pg::OpenRelation catalog(AttributeRelationId, RowExclusiveLock);
  PG(InsertPgAttributeTuples(catalog.get(), description, table, nullptr, nullptr));
}

// What CREATE TABLE does beyond CREATE VIEW.
void give_storage(Oid view) {
  add_system_columns(view);
  const Oid file = PG(pg::compat::new_file_number());
  update_class(view, [&](FormData_pg_class& row) {
    row.relkind = RELKIND_RELATION;
    row.relam = HEAP_TABLE_AM_OID;
    row.relfilenode = file;
  });
  TransactionId frozen = InvalidTransactionId;
  MultiXactId oldest = 0;
  {
    const pg::OpenRelation table(view, NoLock);
    PG(pg::compat::create_storage(table.get(), &frozen, &oldest));
    PG(pgstat_create_relation(table.get()));
  }
  update_class(view, [&](FormData_pg_class& row) {
    row.relfrozenxid = frozen;
    row.relminmxid = oldest;
  });
  PG(NewRelationCreateToastTable(view, Datum{0}));
}

}  // namespace

void turn_into_table(Oid view) {
  {
    const pg::OpenRelation relation(view, NoLock);
    PG(CheckTableNotInUse(relation.get(), "convert"));
    PG(CheckAttributeNamesTypes(relation->rd_att, RELKIND_RELATION, 0));
  }
  drop_select_rule(view);
  if (PG(get_rel_relkind(view)) == RELKIND_VIEW) give_storage(view);
  update_class(view, [](FormData_pg_class& row) {
    row.relkind = RELKIND_RELATION;
    row.relhasrules = false;
    row.relispopulated = true;
  });
}

}  // namespace pg_trickle::api
