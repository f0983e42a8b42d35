// A rebuild keeps no reader out, so it serves for a new query as long as nothing else has to change under the
// readers. Other columns do, and so do the stages that the reads of an IMMEDIATE table use. Then a successor
// is filled beside the table, and takes over at the end. No trigger or subscriber would hear of that, so a
// table that has one is changed in place, under a lock.
#include "pg_trickle/api/lifecycle/new_query.hpp"

#include "pg_trickle/api/ddl/frozen_columns.hpp"
#include "pg_trickle/api/ddl/migration.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/api/lifecycle/successor.hpp"
#include "pg_trickle/pg/exclusive_lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/storage.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/context.hpp"
#include "pg_trickle/refresh/row_security.hpp"

namespace pg_trickle::api {
namespace {

using catalog::Definition;
using fmt::format;

// Its name could come to mean something else, such as a function of the whole row.
void refuse_losing_used_columns(Oid table, const std::vector<OutputColumn>& wanted) {
  for (const OutputColumn& column : columns_of(table)) {
    if (std::ranges::count(wanted, column.name, &OutputColumn::name) > 0) continue;
    for (const Oid reader : column_readers(table, {column.plain_name})) {
      throw pg::Error(
          ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
          format("cannot remove column {} from stream table {}", column.name, pg::relation_name(table)),
          format("Stream table {} reads it.", pg::relation_name(reader)),
          "First give that table a query that does without it, with pgtrickle.alter_stream_table().");
    }
  }
}

// What must hear of each row that comes or goes, in words. Empty if nothing must.
std::string find_consumer(Oid table) {
  for (const auto& trigger :
       pg::forms<FormData_pg_trigger>(TriggerRelationId, TriggerRelidNameIndexId, {table})) {
    const bool is_for_rows =
        (trigger.tgtype & (TRIGGER_TYPE_INSERT | TRIGGER_TYPE_UPDATE | TRIGGER_TYPE_DELETE)) != 0;
    if (!is_for_rows || trigger.tgenabled == TRIGGER_DISABLED ||
        PG(get_func_namespace(trigger.tgfoid)) == pg::store_schema())
      continue;
    return trigger.tgconstraint != InvalidOid ? pg::described({ConstraintRelationId, trigger.tgconstraint, 0})
                                              : pg::described({TriggerRelationId, trigger.oid, 0});
  }
  for (const List* publications : {PG(GetRelationPublications(table)), PG(GetAllTablesPublications()),
                                   PG(GetSchemaPublications(get_rel_namespace(table)))}) {
    if (publications != NIL) return pg::described({PublicationRelationId, linitial_oid(publications), 0});
  }
  // Only the server's own plugin is known to keep to publications.
  const pg::RunAs reader(pg::store_owner());
  const pg::TextRows slots = pg::select_latest(
      "SELECT slot_name FROM pg_replication_slots WHERE database = current_database() AND plugin <> "
      "'pgoutput'");
  return slots.empty() ? "" : "replication slot " + slots[0][0];
}

// Why a successor could not stand in for the table, or nothing.
std::string why_in_place(Oid table, const std::string& consumer) {
  if (!consumer.empty()) return format("Each row that comes or goes must reach {}.", consumer);
  if (PG(check_enable_rls(table, pg::relation_owner(table), true)) == RLS_ENABLED)
    return "Its policies apply to its owner, and so to each row that is written.";
  if (pg::CatalogRow<FormData_pg_class>(RELOID, table)->relam != HEAP_TABLE_AM_OID)
    return "Its access method is not heap.";
  return "";
}

void delete_rows(const Definition& definition) {
  const refresh::AsOwner owner(definition);
  const refresh::InContext permitted(
      {.stored = {{definition.table}}, .write = {{definition.table, refresh::trigger_depth()}}});
  pg::execute("DELETE FROM " + pg::relation_name(definition.table));
}

// No read waits behind it for long, nor does it wait for a vacuum to end.
void lock_at_the_end(const std::vector<Oid>& relations) {
  for (const Oid relid : relations) PG(LockRelationOid(relid, ShareUpdateExclusiveLock));
  pg::lock_between_reads(relations);
}

class QueryChange {
 public:
  QueryChange(const Definition& old, Definition& wanted, Query* query, int64 frozen_rows)
      : old_(old), wanted_(wanted), query_(query), frozen_rows_(frozen_rows) {
    refuse_losing_used_columns(table_, columns_);
    check_reshaping(table_, columns_);
    migration_.expect_reordering(table_);
  }

  void run(bool fill) {
    const bool disturbs_readers =
        reshapes_ || old_.mode == catalog::Mode::Immediate || (!old_.frozen_where.empty() && !keeps_rows_);
    if (!fill || old_.query_view == InvalidOid || !disturbs_readers) return in_place(fill);
    const std::string why = why_in_place(table_, consumer_);
    if (const auto successor = why.empty() ? Successor::of(old_, columns_, keeps_rows_) : std::nullopt)
      return beside(*successor);
    pg::notice(format("readers of {} will wait until this transaction ends", pg::relation_name(table_)),
               why.empty() ? "An index or constraint of the table cannot be made on another." : why);
    in_place(fill);
  }

 private:
  void store_query(Definition& definition) const {
    store_new_query(definition, query_);
    refuse_thawing(definition, frozen_rows_);
    state::record_gap(definition.table, {catalog::Gap::QueryReplaced});
  }

  void beside(const Successor& successor) {
    Definition next = wanted_;
    next.table = successor.table();
    next.query_view = next.properties_view = InvalidOid;
    successor.fill([&] {
      store_query(next);
      catalog::refuse_cycles({.table = table_, .query_view = next.query_view});
      activate(next, true);
    });
    std::vector<Oid> relations = hold_readers(table_, displaced_);
    std::ranges::copy(successor.outgoing(), std::back_inserter(relations));
    lock_at_the_end(relations);
    migration_.release_readers(table_, displaced_);
    wanted_ = successor.take_over();
    migration_.rebind_readers();
    finish();
  }

  void in_place(bool fill) {
    if (reshapes_) {
      lock_with_readers(table_, displaced_);
      migration_.release_readers(table_, displaced_);
      drop_invalid_indexes(table_);
      if (!keeps_rows_) empty_table();
      reshape(table_, columns_, keeps_rows_, pg::execute_for_user);
    }
    if (old_.query_view == InvalidOid) ensure_replica_identity(table_);
    store_query(wanted_);
    migration_.rebind_readers();
    activate(wanted_, fill);
    // An older snapshot would find no rows, or none of the values of a column that has moved.
    if (reshapes_ && fill) pg::show_rows_to_all_snapshots(table_);
    finish();
  }

  void empty_table() const {
    if (!consumer_.empty()) return delete_rows(old_);
    pg::execute_for_user(pg::relation_owner(table_), "TRUNCATE " + pg::relation_name(table_));
  }

  void finish() {
    if (refresh::exposed_source(wanted_) != InvalidOid) lock_at_the_end({table_});
    refresh::protect_rows(wanted_);
    migration_.refill_readers();
  }

  const Definition& old_;
  Definition& wanted_;
  Query* query_;
  int64 frozen_rows_;
  Oid table_ = old_.table;
  std::vector<OutputColumn> columns_ = columns_of(query_);
  bool reshapes_ = columns_ != columns_of(table_);
  std::set<std::string> displaced_ = displaced_columns(table_, columns_);
  bool keeps_rows_ = !wanted_.frozen_where.empty();
  std::string consumer_ = find_consumer(table_);
  Migration migration_{"change the columns of " + pg::relation_name(table_)};
};

}  // namespace

void lock_for_new_query(Oid table) { PG(LockRelationOid(table, ShareRowExclusiveLock)); }

void replace_query(const Definition& old, Definition& wanted, Query* query, bool fill, int64 frozen_rows) {
  lock_for_new_query(old.table);
  QueryChange(old, wanted, query, frozen_rows).run(fill);
}

}  // namespace pg_trickle::api
