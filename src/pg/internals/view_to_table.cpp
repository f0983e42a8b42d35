// Turns a view or a materialized view into a table, in place.
//
// The relation keeps its OID, and with it its name, row type, grants, comments and indexes. Whatever depends
// on it, be it a view, a policy, a function or a column, goes on doing so and needs no change.
#include "pg_trickle/pg/internals.hpp"

#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"

extern "C" {
#include <catalog/toasting.h>
#include <rewrite/rewriteSupport.h>
}

namespace pg_trickle::pg {
namespace {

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
  const OpenRelation catalog(AttributeRelationId, RowExclusiveLock);
  PG(InsertPgAttributeTuples(catalog.get(), description, table, nullptr, nullptr));
}

// What CREATE TABLE does beyond CREATE VIEW.
void give_storage(Oid view) {
  add_system_columns(view);
  const Oid file = PG(compat::new_file_number());
  update_class(view, [&](FormData_pg_class& row) {
    row.relkind = RELKIND_RELATION;
    row.relam = HEAP_TABLE_AM_OID;
    row.relfilenode = file;
  });
  TransactionId frozen = InvalidTransactionId;
  MultiXactId oldest = 0;
  {
    const OpenRelation table(view, NoLock);
    PG(compat::create_storage(table.get(), &frozen, &oldest));
    PG(pgstat_create_relation(table.get()));
  }
  update_class(view, [&](FormData_pg_class& row) {
    row.relfrozenxid = frozen;
    row.relminmxid = oldest;
  });
  PG(NewRelationCreateToastTable(view, Datum{0}));
}

// Takes all but the `kept` privileges from all but the owner, in one row of pg_class or pg_attribute. REVOKE
// would miss some that other roles have granted.
void limit_privileges(Relation catalog, HeapTuple row, int field, ObjectAddress object, AclMode kept) {
  const Value stored = field_of(catalog, row, field);
  if (!stored) return;
  const Oid owner = relation_owner(object.objectId);
  call([&] {
    const Acl* before = DatumGetAclP(*stored);
    Acl* after = aclcopy(before);
    for (AclItem item : std::span(ACL_DAT(before), ACL_NUM(before))) {
      ACLITEM_SET_PRIVS_GOPTIONS(item, ACLITEM_GET_PRIVS(item) & ~kept, ACLITEM_GET_GOPTIONS(item) & ~kept);
      if (item.ai_grantee != owner) after = aclupdate(after, &item, ACL_MODECHG_DEL, owner, DROP_CASCADE);
    }
    Datum value = PointerGetDatum(after);
    // A column without privileges has none stored.
    bool null = object.objectSubId != 0 && ACL_NUM(after) == 0;
    CatalogTupleUpdate(catalog, &row->t_self,
                       heap_modify_tuple_by_cols(row, catalog->rd_att, 1, &field, &value, &null));
    Oid* old_roles = nullptr;
    Oid* new_roles = nullptr;
    const int old_count = aclmembers(before, &old_roles);
    const int new_count = aclmembers(after, &new_roles);
    updateAclDependencies(object.classId, object.objectId, object.objectSubId, owner, old_count, old_roles,
                          new_count, new_roles);
    CommandCounterIncrement();
  });
}

// GRANT ALL gave privileges that did nothing, and on a table would empty it or run a trigger as its owner.
void keep_only_reading(Oid view) {
  const AclMode writing = ACL_INSERT | ACL_UPDATE | ACL_DELETE | ACL_TRUNCATE | ACL_REFERENCES | ACL_TRIGGER;
  // MAINTAIN let a role refresh a materialized view.
  const AclMode kept = PG(get_rel_relkind(view)) == RELKIND_VIEW ? ACL_SELECT : ~writing;
  scan(RelationRelationId, ClassOidIndexId, {view}, nullptr, [&](Relation catalog, HeapTuple row) {
    limit_privileges(catalog, row, Anum_pg_class_relacl, {RelationRelationId, view, 0}, kept);
  });
  scan(AttributeRelationId, AttributeRelidNumIndexId, {view}, nullptr, [&](Relation catalog, HeapTuple row) {
    limit_privileges(catalog, row, Anum_pg_attribute_attacl,
                     {RelationRelationId, view, form<FormData_pg_attribute>(row)->attnum}, kept);
  });
}

}  // namespace

void turn_into_table(Oid view) {
  Assert(holds_lock(view, AccessExclusiveLock));
  {
    const OpenRelation relation(view, NoLock);
    PG(CheckTableNotInUse(relation.get(), "convert"));
    PG(CheckAttributeNamesTypes(relation->rd_att, RELKIND_RELATION, 0));
  }
  keep_only_reading(view);
  drop_select_rule(view);
  if (PG(get_rel_relkind(view)) == RELKIND_VIEW) give_storage(view);
  update_class(view, [](FormData_pg_class& row) {
    row.relkind = RELKIND_RELATION;
    row.relhasrules = false;
    row.relispopulated = true;
  });
}

}  // namespace pg_trickle::pg
