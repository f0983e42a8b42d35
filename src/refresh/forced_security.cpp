#include "pg_trickle/refresh/forced_security.hpp"

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::refresh {
namespace {

bool is_forced_on(Oid owner, Oid source) {
  const pg::CatalogRow<FormData_pg_class> table(RELOID, source);
  return table && table->relforcerowsecurity && PG(has_privs_of_role(owner, table->relowner)) &&
         PG(check_enable_rls(source, owner, true)) == RLS_ENABLED;
}

bool hides_every_row(const Compiled& compiled, Oid source) {
  const AsOwner owner(compiled.definition);
  if (!pg::select(fmt::format("SELECT FROM {} LIMIT 1", pg::relation_name(source))).empty()) return false;
  bool has_rows = false;
  for (const Oid table : pg::inheritors(source, AccessShareLock)) {
    if (has_rows || PG(get_rel_relkind(table)) != RELKIND_RELATION) continue;
    pg::scan(
        table, InvalidOid, {}, GetActiveSnapshot(), [&](Relation, HeapTuple) { has_rows = true; }, 1);
  }
  return has_rows;
}

bool is_accepted(const Compiled& compiled, Oid source) {
  using catalog::Gap;
  const auto state = state::find_state(compiled.definition.table);
  if (state && state->gap == Gap{Gap::RepairRequested}) return true;
  if (!state || !state->frontier || state->gap == Gap{Gap::QueryReplaced})
    return !hides_every_row(compiled, source);
  // Nothing is captured for a table whose owner is under row security.
  return state->owner == compiled.owner &&
         std::ranges::none_of(state->needs, [&](const auto& need) { return need.first.relid == source; });
}

}  // namespace

void refuse_forced_security(const Compiled& compiled) {
  if (!compiled.plan().captured.empty()) return;
  for (const analyze::Dependencies* used : {compiled.dependencies.get(), &compiled.analysis.implicit}) {
    for (const Oid source : used->tables) {
      if (!is_forced_on(compiled.owner, source) || is_accepted(compiled, source)) continue;
      throw pg::Error(ERRCODE_INSUFFICIENT_PRIVILEGE,
                      fmt::format("{} needs an owner with BYPASSRLS, since row security is forced on {}",
                                  pg::relation_name(compiled.definition.table), pg::relation_name(source)),
                      "It would otherwise lose the rows that the policies hide from its owner.",
                      "Give it such an owner, or call pgtrickle.repair_stream_table() to keep only what its "
                      "owner may see.");
    }
  }
}

}  // namespace pg_trickle::refresh
