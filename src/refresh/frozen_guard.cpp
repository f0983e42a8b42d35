#include "pg_trickle/refresh/frozen_guard.hpp"

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::refresh {
namespace {

// A restore goes by name, and is taken to be over once it has made the statement's guard.
constexpr std::string_view kFrozenGuard = "pgtrickle_frozen_guard";

// How it fires; nothing if it is not there.
std::optional<char> frozen_guard_of(Oid table) {
  std::optional<char> fires;
  pg::scan(TriggerRelationId, TriggerRelidNameIndexId, {table}, nullptr, [&](Relation, HeapTuple tuple) {
    const auto* trigger = pg::form<FormData_pg_trigger>(tuple);
    if (NameStr(trigger->tgname) == kFrozenGuard) fires = trigger->tgenabled;
  });
  return fires;
}

}  // namespace

bool has_frozen_guard(Oid table) { return frozen_guard_of(table) == TRIGGER_FIRES_ALWAYS; }

std::string guarded_condition(Oid table) {
  const pg::OpenRelation relation(table, AccessShareLock);
  const TriggerDesc* triggers = relation->trigdesc;
  for (int i = 0; triggers != nullptr && i < triggers->numtriggers; ++i) {
    const Trigger& trigger = triggers->triggers[i];
    if (trigger.tgname == kFrozenGuard && trigger.tgnargs > 0) return trigger.tgargs[0];
  }
  return "";
}

// It fires afterwards, since a user's BEFORE trigger could change the row again.
void ensure_frozen_guard(const catalog::Definition& definition) {
  const bool wanted = !definition.frozen_where.empty();
  if (wanted ? has_frozen_guard(definition.table) &&
                   guarded_condition(definition.table) == definition.frozen_where
             : !frozen_guard_of(definition.table))
    return;
  const std::string table = pg::relation_name(definition.table);
  pg::execute_as_store_owner(
      wanted ? fmt::format(
                   "CREATE OR REPLACE TRIGGER {0} AFTER INSERT OR UPDATE OR DELETE ON {1} FOR EACH ROW "
                   "EXECUTE FUNCTION pgtrickle_store.guard({2}); ALTER TABLE {1} ENABLE ALWAYS TRIGGER {0}",
                   kFrozenGuard, table, pg::quote_text(definition.frozen_where))
             : fmt::format("DROP TRIGGER {} ON {}", kFrozenGuard, table));
}

}  // namespace pg_trickle::refresh
