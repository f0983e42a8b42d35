// The row trigger that lets users write a stream table's frozen rows, and no others.
#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/frozen/definition.hpp"
#include "pg_trickle/frozen/erasures.hpp"
#include "pg_trickle/frozen/keys.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/store.hpp"

extern "C" {
#include <replication/logicalworker.h>
}

namespace pg_trickle::frozen {
namespace {

// A restore goes by name, and is taken to be over once it has made the statement's guard.
constexpr std::string_view kFrozenGuard = "pgtrickle_frozen_guard";

struct Guard {
  bool always_fires;
  std::string condition;
};

std::optional<Guard> find_guard(Oid table) {
  std::optional<Guard> guard;
  pg::scan(TriggerRelationId, TriggerRelidNameIndexId, {table}, nullptr,
           [&](Relation triggers, HeapTuple tuple) {
             const auto* trigger = pg::form<FormData_pg_trigger>(tuple);
             if (NameStr(trigger->tgname) != kFrozenGuard) return;
             bool null = false;
             const bytea* arguments =
                 PG(DatumGetByteaPP(heap_getattr(tuple, Anum_pg_trigger_tgargs, triggers->rd_att, &null)));
             guard = {trigger->tgenabled == TRIGGER_FIRES_ALWAYS,
                      trigger->tgnargs > 0 ? VARDATA_ANY(arguments) : ""};
           });
  return guard;
}

// One statement's test of its rows. It has no destructor.
struct RowCheck {
  pg::RowExpression is_frozen;
  bool needs_owner;  // it reads settings, or text as a type whose input may run code
  bool logs_erasures;
};

RowCheck* make_row_check(const Definition& definition, TimestampTz watermark, Relation table) {
  const refresh::AsOwner owner(definition);
  Node* test = pg::parse_expression(condition_at(definition, watermark), pg::columns_by_name(table->rd_att));
  return new (PG(palloc(sizeof(RowCheck))))
      RowCheck{pg::RowExpression(test), PG(contain_mutable_functions(test)),
               ErasureLog(definition).is_in_use(nullptr)};
}

// An update erases the row that it replaces if it changes the key.
void log_erasure(const Definition& definition, const TriggerData& event) {
  if (TRIGGER_FIRED_BY_INSERT(event.tg_event)) return;
  const Datum old_key = key_digest(event.tg_trigslot, definition.erasure_key);
  if (TRIGGER_FIRED_BY_UPDATE(event.tg_event)) {
    const Datum new_key = key_digest(event.tg_newslot, definition.erasure_key);
    if (PG(datum_image_eq(old_key, new_key, false, -1))) return;
  }
  ErasureLog(definition).add(old_key);
}

}  // namespace

bool has_guard(Oid table) { return find_guard(table).value_or(Guard{}).always_fires; }

std::string guarded_condition(Oid table) { return find_guard(table).value_or(Guard{}).condition; }

// It fires afterwards, since a user's BEFORE trigger could change the row again.
void ensure_guard(const Definition& definition) {
  const bool wanted = !definition.frozen_where.empty();
  const auto guard = find_guard(definition.table);
  if (wanted ? guard && guard->always_fires && guard->condition == definition.frozen_where : !guard) return;
  const std::string table = pg::relation_name(definition.table);
  pg::execute_as_store_owner(
      wanted ? fmt::format(
                   "CREATE OR REPLACE TRIGGER {0} AFTER INSERT OR UPDATE OR DELETE ON {1} FOR EACH ROW "
                   "EXECUTE FUNCTION pgtrickle_store.guard({2}); ALTER TABLE {1} ENABLE ALWAYS TRIGGER {0}",
                   kFrozenGuard, table, pg::quote_text(definition.frozen_where))
             : fmt::format("DROP TRIGGER {} ON {}", kFrozenGuard, table));
}

bool admit_write(Oid table) {
  if (!has_guard(table)) return false;
  // The watermark and the condition must stand until the write is committed.
  pg::lock(pg::Lock::Refresh, table);
  const auto definition = catalog::find_definition(table);
  if (!definition || !catalog::find_watermark(*definition)) return false;
  catalog::copy_watermark_to_definition(table);
  // A frozen row may hide a live one with its key. A query that cannot be planned must not stop an erasure.
  bool shadows = true;
  {
    const refresh::AsOwner owner(*definition);
    pg::succeeds([&] { shadows = Keys(*refresh::compile(*definition)).can_reopen(); });
  }
  if (shadows) state::record_gap(table, {catalog::Gap::FrozenWhereChanged});
  return true;
}

void check_written_row(FunctionCallInfo fcinfo) {
  const auto& event = *reinterpret_cast<TriggerData*>(fcinfo->context);
  const auto definition = catalog::find_definition(RelationGetRelid(event.tg_relation));
  // A subscription writes past the guard, and every refresh then rebuilds.
  if (!definition || IsLogicalWorker()) return;
  if (fcinfo->flinfo->fn_extra == nullptr) {
    const auto watermark = catalog::find_watermark(*definition);
    if (!watermark) return;
    const pg::AllocateIn with_the_statement(fcinfo->flinfo->fn_mcxt);
    fcinfo->flinfo->fn_extra = make_row_check(*definition, *watermark, event.tg_relation);
  }
  const RowCheck& check = *static_cast<RowCheck*>(fcinfo->flinfo->fn_extra);
  std::optional<refresh::AsOwner> owner;
  if (check.needs_owner) owner.emplace(*definition);
  const bool was_frozen = check.is_frozen.holds(event.tg_trigslot);
  if (was_frozen && (!TRIGGER_FIRED_BY_UPDATE(event.tg_event) || check.is_frozen.holds(event.tg_newslot)))
    return check.logs_erasures ? log_erasure(*definition, event) : void();
  throw pg::Error(
      ERRCODE_WRONG_OBJECT_TYPE,
      fmt::format(fmt::runtime(was_frozen ? "cannot unfreeze a row of stream table {}"
                                          : "cannot change a row of stream table {} that is not frozen"),
                  pg::relation_name(definition->table)),
      fmt::format("Only rows that met {} at the last refresh may be written.", definition->frozen_where),
      was_frozen ? "Delete the row, and change the tables that the query reads."
                 : "Change the tables that the query reads.");
}

void before_truncate(const Definition& definition) {
  if (definition.frozen_where.empty()) return;
  if (const int64 count = count_rows(definition); count > 0) {
    pg::warn("TRUNCATE discards " + rows_in_words(count, definition.table),
             "The next refresh fills the table from what its sources still hold.", "Roll back to keep them.");
  }
  catalog::forget_watermark(definition.table);
  ErasureLog(definition).clear();
}

}  // namespace pg_trickle::frozen
