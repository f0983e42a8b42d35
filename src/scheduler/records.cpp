#include "pg_trickle/scheduler/records.hpp"

#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/scheduler/read_counts.hpp"
#include "pg_trickle/scheduler/shared_table.hpp"

namespace pg_trickle::scheduler {
namespace {

using Records = SharedTable<Record, &Shared::records_table>;

}  // namespace

std::optional<Record> find_record(policy::TableKey key) {
  std::optional<Record> copy;
  update_record(key, [&](const Record& record) { copy = record; });
  return copy;
}

void update_record(policy::TableKey key, const std::function<void(Record&)>& change) {
  if (pg::preloaded()) Records::visit(key, LW_EXCLUSIVE, change);
}

void store_specs(Oid database, const std::map<Oid, policy::TableSpec>& specs) {
  Records::scan(database, [&](const Record& record) { return specs.contains(record.key.table); });
  for (const auto& spec : specs)
    Records::update_or_add({database, spec.first}, [&](Record& record) { record.spec = spec.second; });
  forget_read_counts(database, [&](Oid table) { return specs.contains(table); });
}

std::map<Oid, policy::TableSpec> scheduled_specs(Oid database) {
  std::map<Oid, policy::TableSpec> specs;
  Records::scan(database, [&](const Record& record) {
    if (record.spec.schedule.kind != policy::Schedule::Kind::Manual) specs[record.key.table] = record.spec;
    return true;
  });
  return specs;
}

}  // namespace pg_trickle::scheduler
