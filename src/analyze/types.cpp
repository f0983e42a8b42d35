#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/pg/rows.hpp"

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

// An extension's update can give its type a hash function, or another one. Names outlast a dump, unlike OIDs.
uint32 hash_method_version(Oid type) {
  const TypeCacheEntry* entry = PG(lookup_type_cache(type, TYPECACHE_HASH_PROC | TYPECACHE_BTREE_OPFAMILY));
  const Oid equal_image = PG(
      get_opfamily_proc(entry->btree_opf, entry->btree_opintype, entry->btree_opintype, BTEQUALIMAGE_PROC));
  const Oid method = entry->hash_proc != InvalidOid ? entry->hash_proc : equal_image;
  return method != InvalidOid ? pg::text_hash(pg::Function(method).source()) : 0;
}

void describe_parts(Oid type, delta::Type& described) {
  for_each_type_within(type, [&](Oid part) {
    if (PG(get_typtype(part) == TYPTYPE_BASE && !type_is_array(part)))
      described.hash_version += hash_method_version(part);
    const Oid relid = PG(get_typ_typrelid(part));
    if (relid == InvalidOid) return;
    const char kind = PG(get_rel_relkind(relid));
    if (kind == RELKIND_RELATION || kind == RELKIND_PARTITIONED_TABLE) described.tables.insert(relid);
    TupleDesc fields = PG(lookup_rowtype_tupdesc_copy(part, -1));
    for (int i = 0; i < fields->natts; ++i) {
      described.hash_version =
          hash_combine(described.hash_version, TupleDescAttr(fields, i)->attisdropped ? 1 : 2);
    }
  });
}

std::string kinship_of(Oid base, Oid collation) {
  if (base == INT2OID || base == INT4OID) base = INT8OID;
  return fmt::format("{} {}", base == VARCHAROID ? TEXTOID : base, collation);
}

}  // namespace

void for_each_type_within(Oid type, const std::function<void(Oid)>& visit) {
  const Oid base = PG(getBaseType(type));
  visit(base);
  for (const Oid part :
       {PG(get_element_type(base)), PG(get_multirange_range(base)), PG(get_range_subtype(base))}) {
    if (part != InvalidOid) for_each_type_within(part, visit);
  }
  if (PG(get_typtype(base)) != TYPTYPE_COMPOSITE) return;
  TupleDesc fields = PG(lookup_rowtype_tupdesc_copy(base, -1));
  for (int i = 0; i < fields->natts; ++i) {
    const auto* field = TupleDescAttr(fields, i);
    if (!field->attisdropped) for_each_type_within(field->atttypid, visit);
  }
}

TypeId type_of(Node* expression) {
  return PG(TypeId{exprType(expression), exprTypmod(expression), exprCollation(expression)});
}

bool is_exact(const TypeId& id) {
  int32 typmod = id.typmod;
  const Oid base = PG(getBaseTypeAndTypmod(id.type, &typmod));
  return equal_means_identical(base, typmod, id.collation);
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
  if (entry->lt_opr != InvalidOid) {
    const auto comparison = [&](int16 strategy) {
      return pg::operator_name(
          PG(get_opfamily_member(entry->btree_opf, entry->btree_opintype, entry->btree_opintype, strategy)));
    };
    type.less = comparison(BTLessStrategyNumber);
    type.at_most = comparison(BTLessEqualStrategyNumber);
    type.at_least = comparison(BTGreaterEqualStrategyNumber);
    type.greater = comparison(BTGreaterStrategyNumber);
  }
  if (base != id.type) type.compare_as = "::" + pg::type_name(base, -1);
  // A plain cast would check the domain's constraints.
  type.null =
      fmt::format(fmt::runtime(base != id.type ? "(SELECT NULL::{} WHERE false)" : "NULL::{}"), type.name);
  type.storable =
      entry->typtype != TYPTYPE_PSEUDO && (id.collation != InvalidOid || entry->typcollation == InvalidOid);
  type.exact = is_exact(id);
  type.fixed_width = entry->typlen > 0;
  const bool short_text =
      (base == VARCHAROID || base == BPCHAROID) && typmod >= 0 && typmod <= kMaxIndexedCharacters;
  if (entry->lt_opr != InvalidOid && (type.fixed_width || short_text || base == NUMERICOID)) {
    type.index = delta::IndexMethod::Btree;
  } else if (base == TEXTOID || base == VARCHAROID) {
    type.index = delta::IndexMethod::HashedText;
  } else if (entry->hash_proc != InvalidOid) {
    type.index = delta::IndexMethod::Hash;
  }
  type.kinship = kinship_of(base, id.collation);
  describe_parts(base, type);
  return type;
}

}  // namespace pg_trickle::analyze
