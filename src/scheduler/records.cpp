#include "pg_trickle/scheduler/records.hpp"

#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/compat.hpp"

namespace pg_trickle::scheduler {
namespace {

dshash_table* create_or_attach() {
  dshash_parameters parameters{};
  parameters.key_size = sizeof(policy::TableKey);
  parameters.entry_size = sizeof(Record);
  parameters.compare_function = dshash_memcmp;
  parameters.hash_function = dshash_memhash;
  pg::compat::copy_keys_plainly(parameters);
  parameters.tranche_id = shared().tranche;

  const pg::AllocateIn forever(TopMemoryContext);
  const Locked state;
  const bool exists = state->records_area != 0;
  dsa_area* area = PG(exists ? dsa_attach(state->records_area) : dsa_create(state->tranche));
  PG(dsa_pin_mapping(area));
  if (exists) return PG(dshash_attach(area, &parameters, state->records_table, nullptr));
  dshash_table* table = PG(dshash_create(area, &parameters, nullptr));
  PG(dsa_pin(area));
  state->records_area = dsa_get_handle(area);
  state->records_table = dshash_get_hash_table_handle(table);
  return table;
}

dshash_table* records() {
  static dshash_table* const table = create_or_attach();
  return table;
}

// Deletes the records for which `keep` is false.
void scan(Oid database, const std::function<bool(const Record&)>& keep) {
  dshash_seq_status status;
  dshash_seq_init(&status, records(), true);
  while (const auto* record = static_cast<const Record*>(PG(dshash_seq_next(&status)))) {
    if (record->key.database == database && !keep(*record)) PG(dshash_delete_current(&status));
  }
  dshash_seq_term(&status);
}

}  // namespace

std::optional<Record> find_record(policy::TableKey key) {
  std::optional<Record> copy;
  update_record(key, [&](const Record& record) { copy = record; });
  return copy;
}

void update_record(policy::TableKey key, const std::function<void(Record&)>& change) {
  if (!pg::preloaded()) return;
  dshash_table* table = records();
  auto* record = static_cast<Record*>(PG(dshash_find(table, &key, true)));
  if (record == nullptr) return;
  change(*record);
  dshash_release_lock(table, record);
}

void store_specs(Oid database, const std::map<Oid, policy::TableSpec>& specs) {
  scan(database, [&](const Record& record) { return specs.contains(record.key.table); });
  dshash_table* table = records();
  for (const auto& [relid, spec] : specs) {
    const policy::TableKey key{database, relid};
    bool found = false;
    auto* record = static_cast<Record*>(PG(dshash_find_or_insert(table, &key, &found)));
    if (!found) std::construct_at(record)->key = key;
    record->spec = spec;
    dshash_release_lock(table, record);
  }
}

std::map<Oid, policy::TableSpec> scheduled_specs(Oid database) {
  std::map<Oid, policy::TableSpec> specs;
  scan(database, [&](const Record& record) {
    if (record.spec.schedule.kind != policy::Schedule::Kind::Manual) specs[record.key.table] = record.spec;
    return true;
  });
  return specs;
}

}  // namespace pg_trickle::scheduler
