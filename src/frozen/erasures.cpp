#include "pg_trickle/frozen/erasures.hpp"

#include <iterator>
#include <sstream>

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

// All that decides how the type's values are printed, in words that a restore leaves alone.
std::string form_of(Oid type, int32 modifier) {
  type = PG(getBaseTypeAndTypmod(type, &modifier));
  std::string form =
      fmt::format("{}({})", pg::CatalogRow<FormData_pg_type>(TYPEOID, type)->typname.data, modifier);
  const Oid range = PG(get_multirange_range(type));
  for (const Oid part : {PG(get_element_type(type)), PG(get_range_subtype(type)), range}) {
    if (part != InvalidOid) form += form_of(part, -1);
  }
  if (const Oid fields = PG(get_typ_typrelid(type))) {
    TupleDesc row = pg::live_columns(pg::OpenRelation(fields, AccessShareLock).get());
    for (int i = 0; i < row->natts; ++i)
      form += form_of(TupleDescAttr(row, i)->atttypid, TupleDescAttr(row, i)->atttypmod);
  }
  if (!PG(type_is_enum(type))) return form;
  return form + pg::select_latest(fmt::format(
                    "SELECT ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = {} ORDER BY enumsortorder)",
                    type))[0][0];
}

std::string erasure_key(const Keys& keys) {
  TupleDesc row = pg::live_columns(pg::OpenRelation(keys.compiled.definition.table, AccessShareLock).get());
  std::string text = fmt::format("{} of", fmt::join(keys.row_key(), " "));
  for (const int i : keys.row_key())
    text += " " + form_of(TupleDescAttr(row, i)->atttypid, TupleDescAttr(row, i)->atttypmod);
  return text;
}

}  // namespace

ErasureLog::ErasureLog(const catalog::Definition& definition)
    : table_(pg::store_relation(log_name(definition))) {}

bool ErasureLog::has_rows(int64 least, Snapshot snapshot) const {
  if (table_ == InvalidOid || (pg::is_unlogged(table_) && RecoveryInProgress())) return false;
  const auto count = [&](Relation, HeapTuple) { --least; };
  pg::scan(table_, InvalidOid, {}, snapshot, count, least);
  return least == 0;
}

void ErasureLog::add_digests_to(pg::RowStore& digests) const {
  pg::scan(table_, InvalidOid, {}, GetActiveSnapshot(),
           [&](Relation, HeapTuple tuple) { PG(tuplestore_puttuple(digests.get(), tuple)); });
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

// Not by TRUNCATE, which would wait for a dump, nor by DELETE, which a publication can forbid.
void ErasureLog::clear() const {
  if (table_ == InvalidOid) return;
  PG(LockRelationOid(table_, RowExclusiveLock));
  pg::scan(table_, InvalidOid, {}, nullptr,
           [](Relation log, HeapTuple tuple) { PG(simple_heap_delete(log, &tuple->t_self)); });
  PG(CommandCounterIncrement());
}

void reconcile_key(Compiled& compiled, state::State& state) {
  const auto old = catalog::find_definition(compiled.definition.table);
  if (!old) return;
  catalog::Definition definition = *old;
  {
    const refresh::AsOwner owner(compiled.definition);
    const bool logs_erasures = !old->frozen_where.empty() && condition_of(*old).holds_by_state();
    pg::succeeds([&] {
      definition.key = result_key(compiled).value_or(std::vector<int>{});
      definition.erasure_key = logs_erasures ? erasure_key(Keys(compiled)) : "";
    });
  }
  if (const bool wanted = !definition.erasure_key.empty();
      wanted != (ErasureLog(*old).table() != InvalidOid)) {
    const std::string name = pg::qualified_name(pg::store_schema(), log_name(definition));
    pg::execute_as_store_owner(wanted ? fmt::format("CREATE TABLE {} (digest bytea NOT NULL)", name)
                                      : "DROP TABLE " + name);
  }
  if (definition.key == old->key && definition.erasure_key == old->erasure_key) return;
  catalog::store_properties(definition);
  if (definition.frozen_where.empty()) return;
  if (const ErasureLog log(definition); log.has_erasures()) log.clear();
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

Datum key_digest(TupleTableSlot* row, const std::string& erasure_key) {
  std::istringstream positions(erasure_key);
  const std::set<int> key(std::istream_iterator<int>(positions), {});
  const pg::LocalSettings settings;
  pg::print_exactly(settings.set("TimeZone", "UTC").set("bytea_output", "hex").set("lc_monetary", "C"));
  PG(slot_getallattrs(row));
  std::string text;
  for (int i = 0, position = 0; i < row->tts_tupleDescriptor->natts; ++i) {
    const auto* column = TupleDescAttr(row->tts_tupleDescriptor, i);
    if (column->attisdropped || !key.contains(position++)) continue;
    text +=
        row->tts_isnull[i] ? "," : pg::quote_text(pg::printed(column->atttypid, row->tts_values[i])) + ",";
  }
  const Datum bytes = pg::text_datum(text);
  return PG(DirectFunctionCall1(sha256_bytea, bytes));
}

}  // namespace pg_trickle::frozen
