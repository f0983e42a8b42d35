// Facts about relations, from the catalogs.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

// The table and all below it, without temporary children: their rows are one session's, and never a source's.
// Partitions that are being detached count, whatever the snapshot.
std::vector<Oid> inheritors(Oid relid, LOCKMODE lock);
struct Child {
  Oid table;
  bool detaching;
};
// In OID order.
std::vector<Child> children(Oid parent);
inline bool is_partitioned(Oid relid) { return PG(get_rel_relkind(relid)) == RELKIND_PARTITIONED_TABLE; }
std::set<Oid> with_ancestors(Oid table);
std::vector<Oid> indexes_of(Oid table);
// InvalidOid for a relation that is gone.
Oid relation_owner(Oid relid);
// False for a relation that is gone.
bool is_unlogged(Oid relid);
// False only for a table without pages. It neither waits for a lock nor keeps one.
bool may_have_rows(Oid table);
// " TABLESPACE x", or nothing for the database's default.
std::string tablespace_clause(Oid tablespace);
// False for a relation that is gone.
bool has_flag(Oid relid, bool FormData_pg_class::*flag);
// These change pg_class, without the lock that the DDL for it would take.
void update_class(Oid relid, const std::function<void(FormData_pg_class&)>& change);
void set_flag(Oid relid, bool FormData_pg_class::*flag);

// The tuple at an offset of a locked heap page; its t_data is null if there is none.
inline HeapTupleData tuple_at(Relation table, Buffer buffer, OffsetNumber offset) {
  Page page = BufferGetPage(buffer);
  ItemId item = PageGetItemId(page, offset);
  HeapTupleData tuple{ItemIdGetLength(item), {}, RelationGetRelid(table), nullptr};
  if (ItemIdIsNormal(item)) tuple.t_data = reinterpret_cast<HeapTupleHeader>(PageGetItem(page, item));
  ItemPointerSet(&tuple.t_self, BufferGetBlockNumber(buffer), offset);
  return tuple;
}

}  // namespace pg_trickle::pg
