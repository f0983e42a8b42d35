// LOCK TABLE goes on from an IMMEDIATE table to its sources, as it does from a view.
//
// Views are done here too. The server believes what a view's stored query says of the relations under it, and
// would crash on one that has since been converted to a table.
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/immediate/sources.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::immediate {
namespace {

// Any one of them will do.
AclMode rights_to_lock(LOCKMODE mode) {
  AclMode rights = ACL_ALL_RIGHTS_RELATION & ~(ACL_SELECT | ACL_INSERT | ACL_REFERENCES | ACL_TRIGGER);
  // From 16, the right to a lock gives that to any weaker one.
  constexpr bool kGivesWeaker = pg::compat::kLockRightCoversWeaker;
  if (mode == RowExclusiveLock || (kGivesWeaker && mode < RowExclusiveLock)) rights |= ACL_INSERT;
  if (mode != AccessShareLock) return rights;
  return kGivesWeaker ? rights | ACL_SELECT : ACL_SELECT;
}

// It raises errors the server's way.
void require_right_to_lock(Oid relation, Oid role, LOCKMODE mode) {
  const char kind = get_rel_relkind(relation);
  if (kind == '\0') return;
  const AclResult result = pg_class_aclcheck(relation, role, rights_to_lock(mode));
  aclcheck_error(result, get_relkind_objtype(kind), get_rel_name(relation));
}

void lock_as_told(Oid relation, const LockStmt& statement) {
  if (!statement.nowait) return PG(LockRelationOid(relation, statement.mode));
  if (PG(ConditionalLockRelationOid(relation, statement.mode))) return;
  if (const char* name = PG(get_rel_name(relation)))
    throw pg::Error(ERRCODE_LOCK_NOT_AVAILABLE,
                    fmt::format("could not obtain lock on relation \"{}\"", name));
}

Oid role_that_reads_for(Oid oid) {
  const pg::OpenRelation relation(oid, NoLock);
  return relation->rd_rel->relkind == RELKIND_VIEW && RelationHasSecurityInvoker(relation.get())
             ? GetUserId()
             : relation->rd_rel->relowner;
}

// Any reader of an IMMEDIATE table gets ACCESS SHARE on what is below it. And pg_dump, which locks tables but
// no views, must not fail for the owner's rights.
void lock_uses_of(Oid reader, bool checks, const LockStmt& statement, std::set<Oid>& seen) {
  if (!stands_for_query(reader) || !seen.insert(reader).second) return;
  PG(check_stack_depth());
  checks = checks && (statement.mode != AccessShareLock || !is_immediate(reader));
  const Oid role = role_that_reads_for(reader);
  for (const Use& use : uses_of(reader)) {
    const char kind = PG(get_rel_relkind(use.relation));
    if (kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE && kind != RELKIND_VIEW) continue;
    if (checks) PG(require_right_to_lock(use.relation, role, statement.mode));
    lock_as_told(use.relation, statement);
    for (const Oid child : use.with_children ? pg::inheritors(use.relation, NoLock) : std::vector<Oid>{})
      lock_as_told(child, statement);
    lock_uses_of(use.relation, checks, statement, seen);
  }
}

void check_named_relation(const RangeVar* /*name*/, Oid relation, Oid /*previous*/, void* statement) {
  require_right_to_lock(relation, GetUserId(), static_cast<LockStmt*>(statement)->mode);
}

}  // namespace

void lock_tables(LockStmt* statement, const std::function<void(LockStmt*)>& run) {
  const auto find = [](const RangeVar* name) { return PG(RangeVarGetRelid(name, NoLock, true)); };
  const std::vector<RangeVar*> names = pg::items<RangeVar>(statement->relations);
  if (pg::store_schema() == InvalidOid || std::ranges::none_of(names, stands_for_query, find))
    return run(statement);
  LockStmt* part = pg::copy(statement);
  std::set<Oid> seen;
  for (RangeVar* name : names) {
    // With no names, the server still checks that the statement is allowed here.
    const bool is_view = PG(get_rel_relkind(RangeVarGetRelid(name, NoLock, true))) == RELKIND_VIEW;
    part->relations = is_view ? NIL : PG(lappend(NIL, name));
    run(part);
    const Oid relation = PG(RangeVarGetRelidExtended(
        name, statement->mode, statement->nowait ? RVR_NOWAIT : 0, check_named_relation, statement));
    lock_uses_of(relation, true, *statement, seen);
  }
}

}  // namespace pg_trickle::immediate
