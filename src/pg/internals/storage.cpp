// The server exchanges the files of two tables in finish_heap_swap(), but then builds the indexes again while
// it holds its lock. Here they have been built beforehand, and are exchanged too.
#include "pg_trickle/pg/storage.hpp"

#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"

extern "C" {
#include <access/multixact.h>
#include <commands/cluster.h>
#include <storage/predicate.h>
}

namespace pg_trickle::pg {
namespace {

FormData_pg_class class_of(Oid relid) { return *CatalogRow<FormData_pg_class>(RELOID, relid).operator->(); }

void set_rewritten_table(Oid relid, Oid table) {
  if (relid != InvalidOid) update_class(relid, [&](FormData_pg_class& row) { row.relrewrite = table; });
}

bool has_only_frozen_rows(Oid table) {
  bool frozen = true;
  scan(table, InvalidOid, {}, SnapshotAny, [&](Relation, HeapTuple row) {
    frozen = frozen && HeapTupleHeaderXminFrozen(row->t_data) &&
             HeapTupleHeaderGetRawXmax(row->t_data) == InvalidTransactionId;
  });
  return frozen;
}

void check_same_layout(Oid one, Oid other) {
  const OpenRelation first(one, NoLock);
  const OpenRelation second(other, NoLock);
  bool same = first->rd_att->natts == second->rd_att->natts && first->rd_rel->relam == second->rd_rel->relam;
  for (int i = 0; same && i < first->rd_att->natts; ++i)
    same = TupleDescAttr(first->rd_att, i)->atttypid == TupleDescAttr(second->rd_att, i)->atttypid;
  if (same) return;
  throw Error(ERRCODE_INTERNAL_ERROR,
              fmt::format("the new contents of \"{}\" do not fit it", RelationGetRelationName(first.get())));
}

void tie_toast(const FormData_pg_class& table, Oid earlier) {
  if (table.reltoastrelid != InvalidOid)
    PG(changeDependencyFor(RelationRelationId, table.reltoastrelid, RelationRelationId, earlier, table.oid));
}

// Large values are found by the OID of their TOAST table, so that goes with the rows.
void exchange_files(Oid taker, Oid giver) {
  for (const Oid relid : {taker, giver}) PG(LockRelationOid(relid, AccessExclusiveLock));
  check_same_layout(taker, giver);
  const OpenRelation catalog(RelationRelationId, RowExclusiveLock);
  const std::array rows{PG(SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(taker))),
                        PG(SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(giver)))};
  FormData_pg_class& one = *form<FormData_pg_class>(rows[0]);
  FormData_pg_class& other = *form<FormData_pg_class>(rows[1]);
  using Class = FormData_pg_class;
  for (Oid Class::*field : {&Class::relfilenode, &Class::reltablespace, &Class::reltoastrelid,
                            &Class::relfrozenxid, &Class::relminmxid})
    std::swap(one.*field, other.*field);
  std::swap(one.relpages, other.relpages);
  std::swap(one.reltuples, other.reltuples);
  std::swap(one.relallvisible, other.relallvisible);
  compat::swap_frozen_pages(one, other);
  compat::note_exchanged_files(OpenRelation(taker, NoLock).get(), OpenRelation(giver, NoLock).get());
  for (HeapTuple row : rows) PG(CatalogTupleUpdate(catalog.get(), &row->t_self, row));
  tie_toast(one, giver);
  tie_toast(other, taker);
  PG(RemoveStatistics(taker, 0));
  PG(CommandCounterIncrement());
  PG(CopyStatistics(giver, taker));
  PG(CommandCounterIncrement());
}

void name_toast_after(Oid table) {
  const Oid toast = class_of(table).reltoastrelid;
  if (toast == InvalidOid) return;
  const std::string name = fmt::format("pg_toast_{}", table);
  const std::string index_name = name + "_index";
  const Oid index = indexes_of(toast).at(0);
  PG(RenameRelationInternal(toast, name.c_str(), true, false));
  PG(RenameRelationInternal(index, index_name.c_str(), true, true));
  PG(CommandCounterIncrement());
  set_rewritten_table(toast, InvalidOid);
}

}  // namespace

void mark_as_successor(Oid successor, Oid table) {
  set_rewritten_table(successor, table);
  set_rewritten_table(class_of(successor).reltoastrelid, table);
}

Oid final_table(Oid table) {
  const CatalogRow<FormData_pg_class> row(RELOID, table);
  return row && row->relrewrite != InvalidOid ? row->relrewrite : table;
}

std::string final_name(Oid table) { return relation_name(final_table(table)); }

void copy_rows(Oid from, Oid to, int options) {
  const OpenRelation target(to, AccessExclusiveLock);
  TupleDesc columns = target->rd_att;
  const auto values = std::make_unique<std::array<Datum, MaxHeapAttributeNumber>>();
  const auto nulls = std::make_unique<std::array<bool, MaxHeapAttributeNumber>>();
  BulkInsertState bulk = PG(GetBulkInsertState());
  PG(CommandCounterIncrement());
  const UseSnapshot latest(PG(GetLatestSnapshot()));
  const CommandId command = PG(GetCurrentCommandId(true));
  Arena scratch;
  scan(from, InvalidOid, {}, GetActiveSnapshot(), [&](Relation source, HeapTuple row) {
    scratch.reset();
    const AllocateIn for_one_row(scratch.get());
    call([&] {
      heap_deform_tuple(row, source->rd_att, values->data(), nulls->data());
      for (int i = 0; i < columns->natts; ++i)
        (*nulls)[i] = (*nulls)[i] || TupleDescAttr(columns, i)->attisdropped;
      heap_insert(target.get(), heap_form_tuple(columns, values->data(), nulls->data()), command,
                  options | HEAP_INSERT_SKIP_FSM | HEAP_INSERT_NO_LOGICAL, bulk);
    });
  });
  PG(FreeBulkInsertState(bulk));
  PG(CommandCounterIncrement());
}

// As REFRESH MATERIALIZED VIEW does, by writing them frozen.
void show_rows_to_all_snapshots(Oid table) {
  Assert(holds_lock(table, AccessExclusiveLock));
  const FormData_pg_class old = class_of(table);
  if (old.relam != HEAP_TABLE_AM_OID || has_only_frozen_rows(table)) return;
  // A function in an index may need the caller's path.
  const RunAs owner(old.relowner, namespace_search_path);
  const LocalSettings settings;
  fit_bulk_work_to_budget(settings);
  const Oid copy = PG(make_new_heap(table, old.reltablespace, old.relam, old.relpersistence, NoLock));
  copy_rows(table, copy, HEAP_INSERT_FROZEN);
  PG(finish_heap_swap(table, copy, false, false, false, true, RecentXmin, ReadNextMultiXactId(),
                      old.relpersistence));
  PG(CommandCounterIncrement());
}

void discard_rows(Oid table) {
  Assert(holds_lock(table, AccessExclusiveLock));
  const OpenRelation relation(table, NoLock);
  PG(CheckTableNotInUse(relation.get(), "replace the rows of"));
  PG(CheckTableForSerializableConflictIn(relation.get()));
  PG(compat::give_new_file(relation.get()));
  PG(pgstat_count_truncate(relation.get()));
}

void take_storage(Oid table, Oid successor, const std::map<Oid, Oid>& indexes) {
  exchange_files(table, successor);
  for (const auto& pair : indexes) exchange_files(pair.first, pair.second);
  const ObjectAddress emptied{RelationRelationId, successor, 0};
  PG(performDeletion(&emptied, DROP_RESTRICT, PERFORM_DELETION_INTERNAL));
  name_toast_after(table);
  // So that autovacuum knows of them.
  const OpenRelation relation(table, NoLock);
  PG(pgstat_count_heap_insert(relation.get(),
                              static_cast<int64>(std::max(relation->rd_rel->reltuples, 0.0F))));
}

}  // namespace pg_trickle::pg
