#include "pg_trickle/frozen/erasures.hpp"

#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/frozen/keys.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::frozen {
namespace {

std::string log_name(const catalog::Definition& definition) {
  return catalog::store_name(definition) + "_erased";
}

}  // namespace

ErasureLog::ErasureLog(const catalog::Definition& definition)
    : table_(pg::store_relation(log_name(definition))) {}

bool ErasureLog::is_in_use(Snapshot snapshot) const {
  if (table_ == InvalidOid || (pg::is_unlogged(table_) && RecoveryInProgress())) return false;
  bool found = false;
  const auto note = [&](Relation, HeapTuple) { found = true; };
  pg::scan(table_, InvalidOid, {}, snapshot, note, 1);
  return found;
}

std::unique_ptr<pg::RowStore> ErasureLog::digests() const {
  TupleDesc columns = pg::numbered_columns(PG(CreateTemplateTupleDesc(0)), {{"digest", BYTEAOID}});
  auto rows = std::make_unique<pg::RowStore>(columns);
  pg::scan(table_, InvalidOid, {}, GetActiveSnapshot(),
           [&](Relation, HeapTuple tuple) { PG(tuplestore_puttuple(rows->get(), tuple)); });
  return rows;
}

void ErasureLog::add(Datum digest) const {
  PG(LockRelationOid(table_, RowExclusiveLock));
  const pg::OpenRelation log(table_, NoLock);
  bool null = false;
  HeapTuple tuple = PG(heap_form_tuple(log->rd_att, &digest, &null));
  PG(simple_heap_insert(log.get(), tuple));
  heap_freetuple(tuple);
}

void ErasureLog::begin_use() const {
  if (table_ != InvalidOid && !is_in_use(nullptr)) add(pg::text_datum(""));
}

// Not by TRUNCATE, which would wait for a dump.
void ErasureLog::clear() const {
  if (table_ != InvalidOid) pg::execute_as_store_owner("DELETE FROM " + pg::relation_name(table_));
}

void reconcile_key(const Compiled& compiled, state::State& state) {
  auto definition = catalog::find_definition(compiled.definition.table);
  if (!definition) return;
  std::vector<int> key;
  bool logs_erasures = false;
  {
    const refresh::AsOwner owner(compiled.definition);
    pg::succeeds([&] { key = result_key(compiled).value_or(key); });
    logs_erasures = !definition->frozen_where.empty() && condition_of(*definition).holds_by_state();
  }
  if (logs_erasures != (ErasureLog(*definition).table() != InvalidOid)) {
    const std::string name = pg::qualified_name(pg::store_schema(), log_name(*definition));
    pg::execute_as_store_owner(logs_erasures ? fmt::format("CREATE TABLE {} (digest bytea NOT NULL)", name)
                                             : "DROP TABLE " + name);
  }
  if (std::exchange(definition->key, key) == key) return;
  catalog::store_properties(*definition);
  if (definition->frozen_where.empty()) return;
  ErasureLog(*definition).clear();
  if (!state.gap && state.frontier) state.gap = {catalog::Gap::PlanChanged};
}

// The stream table's owner must be able to dump it, but not to attach code to it.
void adopt_erasure_log(const catalog::Definition& definition) {
  const Oid log = ErasureLog(definition).table();
  if (log == InvalidOid) return;
  catalog::tie_to_table(log, definition.table);
  const Oid owner = pg::relation_owner(definition.table);
  const pg::RunAs store_owner(pg::store_owner());
  const std::string has_other_grants = fmt::format(
      "SELECT FROM pg_class WHERE oid = {} AND array_remove(ARRAY['{}'::oid], relowner) <> "
      "ARRAY(SELECT grantee FROM aclexplode(relacl) WHERE grantee <> relowner)",
      log, owner);
  if (pg::select_latest(has_other_grants).empty()) return;
  pg::revoke_all(log);
  pg::execute_as_store_owner(
      fmt::format("GRANT SELECT ON {} TO {}", pg::relation_name(log), pg::role_name(owner)));
}

Datum key_digest(TupleTableSlot* row, std::span<const int> key) {
  const pg::LocalSettings settings;
  pg::print_exactly(settings.set("TimeZone", "UTC").set("bytea_output", "hex"));
  PG(slot_getallattrs(row));
  std::string text;
  for (int i = 0, position = 0; i < row->tts_tupleDescriptor->natts; ++i) {
    const auto* column = TupleDescAttr(row->tts_tupleDescriptor, i);
    if (column->attisdropped || std::ranges::count(key, position++) == 0) continue;
    Oid output = InvalidOid;
    bool is_varlena = false;
    PG(getTypeOutputInfo(column->atttypid, &output, &is_varlena));
    text += row->tts_isnull[i] ? ","
                               : pg::quote_text(PG(OidOutputFunctionCall(output, row->tts_values[i]))) + ",";
  }
  const Datum bytes = pg::text_datum(text);
  return PG(DirectFunctionCall1(sha256_bytea, bytes));
}

}  // namespace pg_trickle::frozen
