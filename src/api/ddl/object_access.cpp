// Checks and follows users' DDL object by object, as the server performs it.
#include "pg_trickle/api/ddl/statements.hpp"

#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/triggers.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::api {
namespace {

using fmt::format;

std::set<Oid> orphans;

// The server invalidates no parent that a child leaves, so a rollback would not tell the caches that it is
// back.
void invalidate_with_ancestors(Oid table) {
  for (const Oid member : pg::with_ancestors(table)) {
    if (PG(get_rel_relkind(member)) == RELKIND_RELATION) PG(CacheInvalidateRelcacheByRelid(member));
  }
}

void on_inheritance_change(Oid child, Oid parent) {
  if (pg::store_schema() == InvalidOid || PG(get_rel_relkind(parent)) == RELKIND_PARTITIONED_INDEX) return;
  for (const Oid table : {child, parent}) {
    if (!catalog::find_definition(table)) continue;
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                    format("stream table {} cannot be a partition or take part in inheritance",
                           pg::relation_name(table)));
  }
  invalidate_with_ancestors(parent);
  // A new table's own row is not visible yet.
  for (const auto& row :
       pg::forms<FormData_pg_class>(RelationRelationId, ClassOidIndexId, {child}, SnapshotSelf)) {
    if (row.relpersistence != RELPERSISTENCE_TEMP) on_partition_change(child, parent);
  }
}

// Within the transaction that made a trigger, its catalog version does not show that it was switched off and
// on.
void on_trigger_change(Oid oid) {
  // Our own DDL runs restricted, as the store's owner.
  if (InSecurityRestrictedOperation() && GetUserId() == pg::store_owner()) return;
  pg::scan(TriggerRelationId, TriggerOidIndexId, {oid}, SnapshotSelf, [](Relation, HeapTuple tuple) {
    const auto* trigger = pg::form<FormData_pg_trigger>(tuple);
    if (PG(get_func_namespace(trigger->tgfoid)) != pg::store_schema()) return;
    if (trigger->tgisinternal)
      return capture::mark_gap(capture::source_named_in(NameStr(trigger->tgname)),
                               catalog::Gap::TriggersSwitched);
    const Oid stream_table = catalog::stream_table_of(trigger->tgrelid);
    const bool is_stage = PG(get_rel_namespace(trigger->tgrelid)) == pg::store_schema();
    state::record_gap(is_stage ? stream_table : trigger->tgrelid,
                      catalog::gap_in(trigger->tgrelid, catalog::Gap::GuardSwitched));
  });
}

void check_constraint(const FormData_pg_constraint& constraint, Oid stream_table) {
  // A refresh may apply a change as a delete and an insert, which such an action would pass on to the
  // application's rows. In the other direction, the guard would refuse the action, and with it the
  // application.
  const auto writes = [](char action) {
    return action != FKCONSTR_ACTION_NOACTION && action != FKCONSTR_ACTION_RESTRICT;
  };
  if (constraint.contype == CONSTRAINT_FOREIGN &&
      (writes(constraint.confdeltype) || writes(constraint.confupdtype))) {
    throw pg::Error(ERRCODE_INVALID_FOREIGN_KEY,
                    format("a foreign key to or from stream table {} cannot change rows",
                           pg::relation_name(stream_table)),
                    "Only refreshes change a stream table, and they may delete a row and insert it again.",
                    "Leave out CASCADE, SET NULL and SET DEFAULT, or put the key on a source table.");
  }
  if (!constraint.condeferred) return;
  throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                  format("constraint \"{}\" cannot be deferred, since it involves stream table {}",
                         NameStr(constraint.conname), pg::relation_name(stream_table)),
                  "A refresh runs as the table's owner, and may leave no check to run after it.",
                  "Leave out INITIALLY DEFERRED.");
}

void on_constraint_change(Oid oid, bool is_new) {
  pg::scan(ConstraintRelationId, ConstraintOidIndexId, {oid}, SnapshotSelf, [&](Relation, HeapTuple tuple) {
    const auto* constraint = pg::form<FormData_pg_constraint>(tuple);
    if (constraint->contype != CONSTRAINT_FOREIGN && constraint->contype != CONSTRAINT_TRIGGER) return;
    for (const Oid table : {constraint->conrelid, constraint->confrelid}) {
      if (table != InvalidOid && (catalog::find_definition(table) || refresh::lacks_definition(table)))
        check_constraint(*constraint, table);
    }
    if (is_new) check_new_foreign_key(*constraint);
  });
}

void on_relation_drop(Oid relid) {
  if (pg::store_schema() == InvalidOid) return;
  invalidate_with_ancestors(relid);
  if (PG(get_rel_relispartition(relid) && get_rel_relkind(relid) == RELKIND_RELATION))
    on_partition_drop(relid);
  if (PG(get_rel_relkind(relid)) != RELKIND_VIEW || PG(get_rel_namespace(relid)) != pg::store_schema())
    return;
  if (const Oid table = catalog::stream_table_of(relid)) orphans.insert(table);
}

}  // namespace

void on_object_access(ObjectAccessType access, Oid catalog, Oid object, int column, void* argument) {
  if (IsBinaryUpgrade) return;
  pg::entry([&] {
    if (access == OAT_POST_ALTER && catalog == InheritsRelationId) {
      on_inheritance_change(object, static_cast<ObjectAccessPostAlter*>(argument)->auxiliary_id);
    } else if ((access == OAT_POST_CREATE || access == OAT_POST_ALTER) && catalog == ConstraintRelationId) {
      on_constraint_change(object, access == OAT_POST_CREATE);
    } else if (access == OAT_POST_ALTER && catalog == RelationRelationId && column == 0) {
      on_relation_change(object);
    } else if (access == OAT_POST_ALTER && catalog == TriggerRelationId) {
      on_trigger_change(object);
    } else if (access == OAT_DROP && catalog == RelationRelationId && column == 0 &&
               (static_cast<ObjectAccessDrop*>(argument)->dropflags & PERFORM_DELETION_INTERNAL) == 0) {
      on_relation_drop(object);
    }
  });
}

std::set<Oid> take_orphans() { return std::exchange(orphans, {}); }

}  // namespace pg_trickle::api
