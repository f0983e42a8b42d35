#include "pg_trickle/scheduler/shared_table.hpp"

#include "pg_trickle/pg/compat.hpp"

namespace pg_trickle::scheduler {
namespace {

dsa_area* attach_area() {
  const Locked state;
  const bool exists = state->tables_area != 0;
  dsa_area* area = PG(exists ? dsa_attach(state->tables_area) : dsa_create(state->tranche));
  PG(dsa_pin_mapping(area));
  if (!exists) PG(dsa_pin(area));
  state->tables_area = dsa_get_handle(area);
  return area;
}

}  // namespace

dshash_table* attach_shared_table(uint64 Shared::*handle, size_t entry_size) {
  dshash_parameters parameters{};
  parameters.key_size = sizeof(policy::TableKey);
  parameters.entry_size = entry_size;
  parameters.compare_function = dshash_memcmp;
  parameters.hash_function = dshash_memhash;
  pg::compat::copy_keys_plainly(parameters);
  parameters.tranche_id = shared().tranche;

  const pg::AllocateIn forever(TopMemoryContext);
  static dsa_area* const area = attach_area();
  const Locked lock;
  uint64& known = shared().*handle;
  if (known != 0) return PG(dshash_attach(area, &parameters, known, nullptr));
  dshash_table* table = PG(dshash_create(area, &parameters, nullptr));
  known = dshash_get_hash_table_handle(table);
  return table;
}

}  // namespace pg_trickle::scheduler
