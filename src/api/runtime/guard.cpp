// The trigger that refuses writes to a stream table but for its frozen rows, and notices those to its stages.
#include "pg_trickle/frozen/definition.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/merger.hpp"

namespace pg_trickle::api {

PG_TRICKLE_FUNCTION(guard) {
  if (!CALLED_AS_TRIGGER(fcinfo))
    throw pg::Error(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED, "guard() is a trigger function");
  const auto* event = reinterpret_cast<TriggerData*>(fcinfo->context);
  const Oid table = RelationGetRelid(event->tg_relation);
  if (refresh::is_merging_into(table)) return 0;
  if (RelationGetNamespace(event->tg_relation) == pg::store_schema()) {
    state::record_gap(catalog::stream_table_of(table), catalog::gap_in(table, catalog::Gap::StageWritten));
    return 0;
  }
  if (TRIGGER_FIRED_FOR_ROW(event->tg_event)) {
    frozen::check_written_row(fcinfo);
    return 0;
  }
  const auto definition = catalog::find_definition(table);
  if (!definition) return 0;
  if (!TRIGGER_FIRED_BY_TRUNCATE(event->tg_event)) {
    if (frozen::admit_write(table)) return 0;
    throw pg::Error(ERRCODE_WRONG_OBJECT_TYPE, "cannot change stream table " + pg::relation_name(table),
                    "It holds the result of its query.",
                    definition->frozen_where.empty()
                        ? "Change the tables that the query reads."
                        : "Refresh it first. Its frozen rows can then be written.");
  }
  state::record_gap(table, {catalog::Gap::TableTruncated});
  frozen::before_truncate(*definition);
  return 0;
}

}  // namespace pg_trickle::api
