// Functions that generated SQL and row indexes call.
#include "pg_trickle/analyze/immutability.hpp"
#include "pg_trickle/analyze/rewrite.hpp"
#include "pg_trickle/catalog/ledger.hpp"
#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/rows.hpp"

namespace pg_trickle::api {
namespace {

// What equal values of a type are sure to share.
enum class Likeness { Hash, Image, Text, Nothing };

struct Argument {
  TypeCacheEntry* type;
  Oid collation;
  Likeness likeness;
};

// Raises errors the server's way.
Likeness likeness_of(const TypeCacheEntry& type, Oid collation) {
  if (type.hash_proc != InvalidOid) return Likeness::Hash;
  const Oid equal_image =
      get_opfamily_proc(type.btree_opf, type.btree_opintype, type.btree_opintype, BTEQUALIMAGE_PROC);
  if (equal_image != InvalidOid &&
      DatumGetBool(OidFunctionCall1Coll(equal_image, collation, type.btree_opintype)))
    return Likeness::Image;
  // ltree has no fixed OID, and no hash function before PostgreSQL 17.
  const bool ltree =
      type.eq_opr != InvalidOid && std::strcmp(get_func_name(get_opcode(type.eq_opr)), "ltree_eq") == 0;
  return ltree || type.type_id == TSVECTOROID ? Likeness::Text : Likeness::Nothing;
}

const Argument* arguments(FunctionCallInfo fcinfo) {
  FmgrInfo* call = fcinfo->flinfo;
  if (call->fn_extra != nullptr) return static_cast<Argument*>(call->fn_extra);
  if (call->fn_expr == nullptr || !IsA(call->fn_expr, FuncExpr) ||
      list_length(castNode(FuncExpr, call->fn_expr)->args) != PG_NARGS())
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "this function must be called by its name");
  return pg::call([&] {
    auto* described =
        static_cast<Argument*>(MemoryContextAlloc(call->fn_mcxt, sizeof(Argument) * PG_NARGS()));
    for (int i = 0; i < PG_NARGS(); ++i) {
      const Node* value = static_cast<Node*>(list_nth(castNode(FuncExpr, call->fn_expr)->args, i));
      TypeCacheEntry* type =
          lookup_type_cache(getBaseType(exprType(value)),
                            TYPECACHE_HASH_PROC_FINFO | TYPECACHE_BTREE_OPFAMILY | TYPECACHE_EQ_OPR);
      described[i] = {type, exprCollation(value), likeness_of(*type, exprCollation(value))};
      if (type->typlen < -1 || type->type_id == INTERNALOID) {
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                errmsg("cannot hash a value of type %s", format_type_be(exprType(value))));
      }
    }
    call->fn_extra = described;
    return described;
  });
}

uint64 hash_of_key(Datum value, const Argument& key) {
  switch (key.likeness) {
    case Likeness::Hash:
      return DatumGetUInt32(PG(FunctionCall1Coll(&key.type->hash_proc_finfo, key.collation, value)));
    case Likeness::Image:
      return pg::hash_value(value, false, key.type->typbyval, key.type->typlen);
    case Likeness::Text:
      return pg::text_hash(pg::printed(key.type->type_id, value));
    case Likeness::Nothing:
      break;
  }
  return 0;
}

std::span<int64> counts_in(ArrayType* array) {
  if (array == nullptr || ARR_NDIM(array) == 0) return {};
  if (ARR_NDIM(array) != 1 || ARR_HASNULL(array))
    throw pg::Error(ERRCODE_INVALID_PARAMETER_VALUE, "counts must be a plain list");
  return {reinterpret_cast<int64*>(ARR_DATA_PTR(array)), static_cast<size_t>(ARR_DIMS(array)[0])};
}

ArrayType* array_argument(FunctionCallInfo fcinfo, int position) {
  if (PG_ARGISNULL(position)) return nullptr;
  auto* array = reinterpret_cast<ArrayType*>(PG_GETARG_POINTER(position));
  return VARATT_IS_EXTENDED(array) ? PG(PG_GETARG_ARRAYTYPE_P(position)) : array;
}

// The display scale, or -1 for NaN and the infinities.
int scale_of(Datum number) {
  return pg::call([&] {
    LOCAL_FCINFO(call, 1);
    InitFunctionCallInfoData(*call, nullptr, 1, InvalidOid, nullptr, nullptr);
    call->args[0] = {number, false};
    const Datum scale = numeric_scale(call);
    return call->isnull ? -1 : DatumGetInt32(scale);
  });
}

}  // namespace

// Equal for rows that are the same byte for byte.
PG_TRICKLE_FUNCTION(row_hash) {
  const Argument* described = arguments(fcinfo);
  uint64 hash = 0;
  for (int i = 0; i < PG_NARGS(); ++i) {
    const TypeCacheEntry* type = described[i].type;
    hash = hash_combine64(hash,
                          pg::hash_value(PG_GETARG_DATUM(i), PG_ARGISNULL(i), type->typbyval, type->typlen));
  }
  return UInt64GetDatum(hash);
}

// Equal for keys that GROUP BY puts together.
PG_TRICKLE_FUNCTION(key_hash) {
  const Argument* described = arguments(fcinfo);
  uint64 hash = 0;
  for (int i = 0; i < PG_NARGS(); ++i)
    hash = hash_combine64(hash, PG_ARGISNULL(i) ? 0 : hash_of_key(PG_GETARG_DATUM(i), described[i]));
  return UInt64GetDatum(hash);
}

// The arguments' bytes, as text that min() and max() can compare.
PG_TRICKLE_FUNCTION(image) {
  const Argument* described = arguments(fcinfo);
  std::string bytes;
  for (int i = 0; i < PG_NARGS(); ++i) {
    const TypeCacheEntry* type = described[i].type;
    Datum value = PG_GETARG_DATUM(i);
    const std::string_view image = PG_ARGISNULL(i) ? "" : pg::image_of(value, type->typbyval, type->typlen);
    const size_t start = bytes.size();
    if (!AllocSizeIsValid(start + 2 * image.size()))
      throw pg::Error(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "a grouping key is too large");
    bytes.resize(start + 2 * image.size() + 1, PG_ARGISNULL(i) ? '!' : ',');
    hex_encode(image.data(), image.size(), &bytes[start]);
  }
  return pg::text_datum(bytes);
}

// Transition function: element n counts the values of scale n - 1, by weight.
PG_TRICKLE_FUNCTION(count_scale) {
  if (AggCheckCallContext(fcinfo, nullptr) == 0)
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "count_scale() is part of an aggregate");
  ArrayType* state = array_argument(fcinfo, 0);
  const int scale = scale_of(PG_GETARG_DATUM(1));
  if (const std::span<int64> counts = counts_in(state); scale >= std::ssize(counts)) {
    catalog::Integers longer(counts.begin(), counts.end());
    longer.resize(scale + 1);
    state = reinterpret_cast<ArrayType*>(DatumGetPointer(catalog::integers_datum(longer)));
  }
  if (scale >= 0) counts_in(state)[scale] += PG_GETARG_INT32(2);
  return PointerGetDatum(state);
}

// Element by element, without trailing zeros.
PG_TRICKLE_FUNCTION(add_counts) {
  catalog::Integers sums;
  for (const int position : {0, 1}) {
    const std::span<int64> counts = counts_in(array_argument(fcinfo, position));
    sums.resize(std::max(sums.size(), counts.size()));
    std::transform(counts.begin(), counts.end(), sums.begin(), sums.begin(), std::plus<>());
  }
  while (!sums.empty() && sums.back() == 0) sums.pop_back();
  return catalog::integers_datum(sums);
}

PG_TRICKLE_FUNCTION(keep_first) { return PG_GETARG_DATUM(0); }

// Its argument, unless a date or time read from that would depend on the clock.
PG_TRICKLE_FUNCTION(fixed_time) {
  if (const std::string word = analyze::word_of_clock(pg::text_of(PG_GETARG_DATUM(0))); !word.empty())
    throw pg::Error(ERRCODE_INVALID_DATETIME_FORMAT,
                    fmt::format("a cast from text reads the clock for \"{}\"", word));
  return PG_GETARG_DATUM(0);
}

PG_TRICKLE_FUNCTION(watched_time) {
  if (!pg::running_functions().empty()) analyze::observe_time(pg::text_of(PG_GETARG_DATUM(0)));
  return PG_GETARG_DATUM(0);
}

}  // namespace pg_trickle::api
