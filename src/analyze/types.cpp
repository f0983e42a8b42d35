#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::analyze {
namespace {

// Well below the size limit of a btree entry, for three columns of four-byte characters.
constexpr int kMaxIndexedCharacters = 200;

bool equal_means_identical(Oid base, int32 typmod, Oid collation) {
  switch (base) {
    case NUMERICOID:
      return typmod >= 0;
    case BPCHAROID:
      if (typmod < 0) return false;
      [[fallthrough]];
    case TEXTOID:
    case VARCHAROID:
    case NAMEOID:
      return collation == InvalidOid || PG(get_collation_isdeterministic(collation));
    case BOOLOID:
    case CHAROID:
    case INT2OID:
    case INT4OID:
    case INT8OID:
    case OIDOID:
    case MONEYOID:
    case DATEOID:
    case TIMEOID:
    case TIMESTAMPOID:
    case TIMESTAMPTZOID:
    case UUIDOID:
    case BYTEAOID:
    case INETOID:
      return true;
    default:
      return PG(type_is_enum(base));
  }
}

}  // namespace

TypeId type_of(Node* expression) {
  return PG(TypeId{exprType(expression), exprTypmod(expression), exprCollation(expression)});
}

delta::Type describe_type(const TypeId& id) {
  int32 typmod = id.typmod;
  const Oid base = PG(getBaseTypeAndTypmod(id.type, &typmod));
  const TypeCacheEntry* entry =
      PG(lookup_type_cache(base, TYPECACHE_EQ_OPR | TYPECACHE_LT_OPR | TYPECACHE_HASH_PROC));
  delta::Type type;
  type.name = pg::type_name(id.type, id.typmod);
  type.collate = pg::collate_clause(id.type, id.collation);
  if (entry->eq_opr != InvalidOid) type.equals = pg::operator_name(entry->eq_opr);
  if (base != id.type) type.compare_as = "::" + pg::type_name(base, -1);
  // A plain cast would check the domain's constraints.
  type.null =
      fmt::format(fmt::runtime(base != id.type ? "(SELECT NULL::{} WHERE false)" : "NULL::{}"), type.name);
  type.storable =
      entry->typtype != TYPTYPE_PSEUDO && (id.collation != InvalidOid || entry->typcollation == InvalidOid);
  type.exact = equal_means_identical(base, typmod, id.collation);
  type.fixed_width = entry->typlen > 0;
  const bool short_text =
      (base == VARCHAROID || base == BPCHAROID) && typmod >= 0 && typmod <= kMaxIndexedCharacters;
  if (entry->lt_opr != InvalidOid && (type.fixed_width || short_text || base == NUMERICOID)) {
    type.index = delta::IndexMethod::Btree;
  } else if (entry->hash_proc != InvalidOid) {
    type.index = delta::IndexMethod::Hash;
  }
  return type;
}

}  // namespace pg_trickle::analyze
