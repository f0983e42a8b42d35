// An outer join gives NULL in a column of any domain, unchecked. So a stream table or a stage can hold one
// that its domain forbids, and a restore must be let put it back. Other values are checked as ever.
#include "pg_trickle/api/ddl/statements.hpp"

#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/pg/internals.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::api {
namespace {

bool is_callers_derived_table(Oid table) {
  return table != InvalidOid && pg::store_schema() != InvalidOid &&
         (catalog::find_definition(table) || PG(get_rel_namespace(table)) == pg::store_schema()) &&
         owns(table);
}

Node* without_check_of_null(Node* value) {
  const auto* cast = IsA(value, CoerceToDomain) ? castNode(CoerceToDomain, value) : nullptr;
  const Node* bare = cast != nullptr ? PG(strip_implicit_coercions(pg::node(cast->arg))) : nullptr;
  if (bare != nullptr && IsA(bare, Const) && castNode(Const, bare)->constisnull)
    return pg::node(PG(makeNullConst(cast->resulttype, cast->resulttypmod, cast->resultcollid)));
  return IsA(value, List) || IsA(value, TargetEntry) ? pg::replace_children(value, without_check_of_null)
                                                     : value;
}

}  // namespace

std::optional<uint64> copy_padded_rows(const CopyStmt& statement) {
  if (statement.filename != nullptr || statement.whereClause != nullptr || XactReadOnly ||
      !is_callers_derived_table(PG(RangeVarGetRelid(statement.relation, NoLock, true))))
    return std::nullopt;
  const Oid relid = PG(RangeVarGetRelid(statement.relation, RowExclusiveLock, false));
  if (!is_callers_derived_table(relid)) return std::nullopt;
  const pg::OpenRelation table(relid, NoLock);
  if (PG(check_enable_rls(relid, InvalidOid, false)) == RLS_ENABLED ||
      PG(pg_class_aclcheck(relid, GetUserId(), ACL_INSERT)) != ACLCHECK_OK)
    return std::nullopt;
  return pg::copy_unchecked_nulls(table.get(), statement);
}

void admit_padded_rows(Query* insert) {
  if (!is_callers_derived_table(rt_fetch(insert->resultRelation, insert->rtable)->relid)) return;
  const auto admit = [](List*& values) {
    if (values != NIL) values = castNode(List, without_check_of_null(pg::node(values)));
  };
  admit(insert->targetList);
  for (RangeTblEntry* entry : pg::items<RangeTblEntry>(insert->rtable)) admit(entry->values_lists);
}

}  // namespace pg_trickle::api
