#include "pg_trickle/pg/cache.hpp"

namespace pg_trickle::pg {

void Watch::row(int system_cache, Oid oid) {
  slots_.push_back(slot_of(PG(GetSysCacheHashValue1(system_cache, ObjectIdGetDatum(oid)))));
}

void Watch::definitions() { slots_.push_back(Definitions); }

void Watch::publications() { slots_.push_back(Publications); }

bool Watch::recheck() const {
  if (std::ranges::any_of(slots_, [&](uint16 slot) { return invalidated_at[slot] > checked_at_; }))
    return false;
  checked_at_ = clock;
  return true;
}

void Watch::register_callbacks() {
  // A key of 0 stands for all.
  CacheRegisterRelcacheCallback(
      [](Datum, Oid relid) { invalidate(relid != InvalidOid ? slot_of(relid) : uint16{Everything}); }, 0);
  for (const int cache : {TYPEOID, NAMESPACEOID}) {
    CacheRegisterSyscacheCallback(
        cache, [](Datum, int, uint32 hash) { invalidate(hash != 0 ? slot_of(hash) : uint16{Everything}); },
        0);
  }
  const SyscacheCallbackFunction whole_class = [](Datum slot, int, uint32) {
    invalidate(DatumGetUInt16(slot));
  };
  for (const int cache : {PROCOID, OPEROID, CASTSOURCETARGET, CLAOID, AMPROCNUM, ENUMOID, COLLOID,
                          TSCONFIGOID, TSCONFIGMAP, TSDICTOID, AUTHOID, AUTHMEMROLEMEM})
    CacheRegisterSyscacheCallback(cache, whole_class, Definitions);
  for (const int cache : {PUBLICATIONOID, PUBLICATIONNAMESPACE, SUBSCRIPTIONOID})
    CacheRegisterSyscacheCallback(cache, whole_class, Publications);
}

}  // namespace pg_trickle::pg
