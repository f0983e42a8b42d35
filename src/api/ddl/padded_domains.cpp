#include "pg_trickle/api/ddl/padded_domains.hpp"

#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/store.hpp"

extern "C" {
#include <commands/copy.h>
#include <commands/copyfrom_internal.h>
}

namespace pg_trickle::api {
namespace {

bool is_domain(Oid type) { return PG(get_typtype(type)) == TYPTYPE_DOMAIN; }

bool is_callers_derived_table(Oid table) {
  return table != InvalidOid && pg::store_schema() != InvalidOid &&
         (catalog::find_definition(table) || PG(get_rel_namespace(table)) == pg::store_schema()) &&
         owns(table);
}

// The server does not call a strict input function for a NULL. An array keeps its elements' in fn_extra.
void skip_nulls(FmgrInfo& input, Oid type, bool binary) {
  input.fn_strict = true;
  const Oid element = PG(get_element_type(type));
  if (element == InvalidOid || !is_domain(element)) return;
  pg::call([&] {
    auto* array = static_cast<ArrayMetaState*>(MemoryContextAllocZero(input.fn_mcxt, sizeof(ArrayMetaState)));
    array->element_type = element;
    get_type_io_data(element, binary ? IOFunc_receive : IOFunc_input, &array->typlen, &array->typbyval,
                     &array->typalign, &array->typdelim, &array->typioparam, &array->typiofunc);
    fmgr_info_cxt(array->typiofunc, &array->proc, input.fn_mcxt);
    array->proc.fn_strict = true;
    input.fn_extra = array;
  });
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
  std::vector<int> padded;
  for (int i = 0; i < table->rd_att->natts; ++i) {
    const Oid type = TupleDescAttr(table->rd_att, i)->atttypid;
    if (is_domain(type) || is_domain(PG(get_element_type(type)))) padded.push_back(i);
  }
  if (padded.empty() || PG(check_enable_rls(relid, InvalidOid, false)) == RLS_ENABLED ||
      PG(pg_class_aclcheck(relid, GetUserId(), ACL_INSERT)) != ACLCHECK_OK)
    return std::nullopt;
  ParseState* parser = PG(make_parsestate(nullptr));
  PG(addRangeTableEntryForRelation(parser, table.get(), RowExclusiveLock, nullptr, false, false));
  CopyFromState copy = PG(BeginCopyFrom(parser, table.get(), nullptr, nullptr, false, nullptr,
                                        statement.attlist, statement.options));
  for (const int i : padded)
    skip_nulls(copy->in_functions[i], TupleDescAttr(table->rd_att, i)->atttypid, copy->opts.binary);
  const uint64 rows = PG(CopyFrom(copy));
  PG(EndCopyFrom(copy));
  return rows;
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
