#include "pg_trickle/pg/internals.hpp"

extern "C" {
#include <commands/copy.h>
#include <commands/copyfrom_internal.h>
}

namespace pg_trickle::pg {
namespace {

bool is_domain(Oid type) { return PG(get_typtype(type)) == TYPTYPE_DOMAIN; }

// The server does not call a strict input function for a NULL. An array keeps its elements' in fn_extra.
void skip_nulls(FmgrInfo& input, Oid type, bool binary) {
  input.fn_strict = true;
  const Oid element = PG(get_element_type(type));
  if (element == InvalidOid || !is_domain(element)) return;
  call([&] {
    auto* array = static_cast<ArrayMetaState*>(MemoryContextAllocZero(input.fn_mcxt, sizeof(ArrayMetaState)));
    array->element_type = element;
    get_type_io_data(element, binary ? IOFunc_receive : IOFunc_input, &array->typlen, &array->typbyval,
                     &array->typalign, &array->typdelim, &array->typioparam, &array->typiofunc);
    fmgr_info_cxt(array->typiofunc, &array->proc, input.fn_mcxt);
    array->proc.fn_strict = true;
    input.fn_extra = array;
  });
}

}  // namespace

std::optional<uint64> copy_unchecked_nulls(Relation table, const CopyStmt& statement) {
  std::vector<int> padded;
  for (int i = 0; i < table->rd_att->natts; ++i) {
    const Oid type = TupleDescAttr(table->rd_att, i)->atttypid;
    if (is_domain(type) || is_domain(PG(get_element_type(type)))) padded.push_back(i);
  }
  if (padded.empty()) return std::nullopt;
  ParseState* parser = PG(make_parsestate(nullptr));
  PG(addRangeTableEntryForRelation(parser, table, RowExclusiveLock, nullptr, false, false));
  CopyFromState copy = PG(
      BeginCopyFrom(parser, table, nullptr, nullptr, false, nullptr, statement.attlist, statement.options));
  for (const int i : padded)
    skip_nulls(copy->in_functions[i], TupleDescAttr(table->rd_att, i)->atttypid, copy->opts.binary);
  const uint64 rows = PG(CopyFrom(copy));
  PG(EndCopyFrom(copy));
  return rows;
}

}  // namespace pg_trickle::pg
