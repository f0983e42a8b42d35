// A GIN operator class that finds text by its hash, for the stages' indexes. A btree refuses a long value,
// and a hash index reads all the copies of a value to add another.
#include "pg_trickle/pg/error.hpp"

PG_TRICKLE_FUNCTION(hash_text) {
  return pg_trickle::pg::call([&] {
    auto* keys = static_cast<Datum*>(palloc(sizeof(Datum)));
    keys[0] = Int32GetDatum(
        DatumGetInt32(DirectFunctionCall1Coll(hashtext, PG_GET_COLLATION(), PG_GETARG_DATUM(0))));
    *reinterpret_cast<int32*>(PG_GETARG_POINTER(1)) = 1;
    return PointerGetDatum(keys);
  });
}

PG_TRICKLE_FUNCTION(text_may_match) {
  const auto* has_key = reinterpret_cast<GinTernaryValue*>(PG_GETARG_POINTER(0));
  return GinTernaryValueGetDatum(has_key[0] == GIN_FALSE ? GIN_FALSE : GIN_MAYBE);
}
