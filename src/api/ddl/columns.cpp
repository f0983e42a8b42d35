#include "pg_trickle/api/ddl/columns.hpp"

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

extern "C" {
#include <catalog/pg_policy.h>
}

namespace pg_trickle::api {
namespace {

using fmt::format;

std::vector<OutputColumn> columns_in(TupleDesc row) {
  std::vector<OutputColumn> columns;
  for (int i = 0; i < row->natts; ++i) {
    const auto* column = TupleDescAttr(row, i);
    if (column->attisdropped) continue;
    columns.push_back({pg::quote_name(NameStr(column->attname)),
                       pg::type_name(column->atttypid, column->atttypmod) +
                           pg::collate_clause(column->atttypid, column->attcollation),
                       NameStr(column->attname)});
  }
  return columns;
}

// The server's own hint would be to truncate the application's table too.
void refuse_if_referenced(Oid table) {
  const std::vector<Oid> referrers = pg::oids(PG(heap_truncate_find_FKs(lappend_oid(NIL, table))));
  if (referrers.empty()) return;
  throw pg::Error(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
                  format("cannot change the columns of stream table {}", pg::relation_name(table)),
                  format("A foreign key of {} refers to it.", pg::relation_name(referrers.front())),
                  "Drop the foreign key, change the query, and add the key again.");
}

pg::Error dependants_in_the_way(Oid table, const std::string& detail) {
  return {ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
          format("cannot change the columns of stream table {}", pg::relation_name(table)), detail,
          "Drop what depends on them and create it again afterwards, or put new columns last."};
}

// The view, policy or function that `use` stands for. Empty for anything else, such as a stream table's
// query.
std::string user_of_column(const FormData_pg_depend& use) {
  if (use.classid == PolicyRelationId || use.classid == ProcedureRelationId)
    return pg::described({use.classid, use.objid, 0});
  if (use.classid != RewriteRelationId) return "";
  const Oid view =
      pg::forms<FormData_pg_rewrite>(RewriteRelationId, RewriteOidIndexId, {use.objid}).at(0).ev_class;
  return PG(get_rel_namespace(view)) == pg::store_schema() ? ""
                                                           : pg::described({RelationRelationId, view, 0});
}

// The users' columns that store values of that type, also within arrays, domains and other rows. A stream
// table's are derived again.
void collect_holders(Oid type, std::set<std::string>& holders) {
  for (const auto& use : pg::dependants_of(TypeRelationId, type)) {
    if (use.classid == TypeRelationId) collect_holders(use.objid, holders);
    if (use.classid != RelationRelationId || use.objsubid <= 0) continue;
    const pg::CatalogRow<FormData_pg_class> holder(RELOID, use.objid);
    if (!holder || holder->relnamespace == pg::store_schema()) continue;
    if (holder->reltype != InvalidOid) collect_holders(holder->reltype, holders);
    const bool is_stored = holder->relkind == RELKIND_RELATION || holder->relkind == RELKIND_MATVIEW;
    if (is_stored && !refresh::has_guard(use.objid))
      holders.insert(pg::described({RelationRelationId, use.objid, use.objsubid}));
  }
}

bool has_lost_replica_identity(Oid table) {
  const pg::OpenRelation relation(table, NoLock);
  return relation->rd_rel->relreplident == REPLICA_IDENTITY_INDEX &&
         PG(RelationGetReplicaIndex(relation.get())) == InvalidOid;
}

void retype(Oid table, const std::vector<OutputColumn>& wanted, const char* conversion) {
  const std::vector<OutputColumn> present = columns_of(table);
  std::vector<std::string> steps;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (present.at(i).type != wanted[i].type)
      steps.push_back(format("ALTER {} TYPE {}{}", wanted[i].name, wanted[i].type, conversion));
  }
  if (steps.empty()) return;
  drop_invalid_indexes(table);
  pg::execute_internal(pg::relation_owner(table),
                       format("ALTER TABLE {} {}", pg::relation_name(table), fmt::join(steps, ", ")));
}

// Columns can only be added at the end, so those after the first new one are dropped and added again. Returns
// those to drop.
std::vector<OutputColumn> out_of_place(const std::vector<OutputColumn>& present,
                                       const std::vector<OutputColumn>& wanted) {
  std::vector<OutputColumn> dropped;
  auto next = wanted.begin();
  for (const OutputColumn& column : present) {
    if (next != wanted.end() && *next == column) {
      ++next;
    } else {
      dropped.push_back(column);
    }
  }
  return dropped;
}

// A column that must move keeps its values under another name, until its successor has taken them.
std::string reshaping_sql(const std::string& table, const std::vector<OutputColumn>& present,
                          const std::vector<OutputColumn>& wanted, bool keep_rows) {
  std::string before;
  std::string after;
  std::vector<std::string> steps;
  std::vector<std::string> copies;
  const std::vector<OutputColumn> leaving = out_of_place(present, wanted);
  for (const OutputColumn& column : leaving) {
    const auto successor = std::ranges::find(wanted, column.name, &OutputColumn::name);
    if (!keep_rows || successor == wanted.end()) {
      steps.push_back("DROP COLUMN " + column.name);
      continue;
    }
    const std::string aside = pg::quote_name(format("{} old {}", copies.size() + 1, column.plain_name));
    before += format("ALTER TABLE {} RENAME {} TO {}; ", table, column.name, aside);
    copies.push_back(format("ALTER {} TYPE {} USING {}", column.name, successor->type, aside));
    after += format("; ALTER TABLE {} DROP COLUMN {}", table, aside);
  }
  for (const OutputColumn& column : std::span(wanted).subspan(present.size() - leaving.size()))
    steps.push_back(format("ADD COLUMN {} {}", column.name, column.type));
  if (!copies.empty()) after = format("; ALTER TABLE {} {}{}", table, fmt::join(copies, ", "), after);
  return format("{}ALTER TABLE {} {}{}", before, table, fmt::join(steps, ", "), after);
}

}  // namespace

std::vector<OutputColumn> columns_of(Query* query) {
  return columns_in(PG(ExecCleanTypeFromTL(query->targetList)));
}

std::vector<OutputColumn> columns_of(Oid relid) {
  return columns_in(pg::OpenRelation(relid, AccessShareLock)->rd_att);
}

void refuse_reshaping(Oid table) {
  throw pg::Error(
      ERRCODE_FEATURE_NOT_SUPPORTED,
      format("cannot change the columns or the persistence of stream table {}", pg::relation_name(table)), "",
      "Change its query with pgtrickle.alter_stream_table(), or the type of a column in its source.");
}

void drop_invalid_indexes(Oid table) {
  PG(LockRelationOid(table, AccessExclusiveLock));
  for (const auto& index : pg::forms<FormData_pg_index>(IndexRelationId, IndexIndrelidIndexId, {table})) {
    if (index.indisvalid) continue;
    const std::string name = pg::relation_name(index.indexrelid);
    if (!refresh::is_row_index(index.indexrelid))
      pg::notice(format("dropping invalid index {}", name),
                 "A concurrent build or drop of it did not finish.");
    pg::execute_internal(pg::relation_owner(table), "DROP INDEX " + name);
  }
}

void cast_columns(Oid table, const std::vector<OutputColumn>& wanted) { retype(table, wanted, ""); }

void empty_and_retype(Oid table, const std::vector<OutputColumn>& wanted) {
  const Oid owner = pg::relation_owner(table);
  refuse_if_referenced(table);
  drop_invalid_indexes(table);
  pg::execute_internal(owner, "TRUNCATE " + pg::relation_name(table));
  // It may not suit the new types, and is derived.
  refresh::drop_row_index(table);
  retype(table, wanted, " USING NULL");
}

std::set<std::string> displaced_columns(Oid table, const std::vector<OutputColumn>& wanted) {
  std::set<std::string> names;
  for (const OutputColumn& column : out_of_place(columns_of(table), wanted)) names.insert(column.plain_name);
  return names;
}

void check_reshaping(Oid table, const std::vector<OutputColumn>& wanted) {
  if (columns_of(table) == wanted) return;
  refuse_if_referenced(table);
  const std::set<std::string> displaced = displaced_columns(table, wanted);
  std::set<std::string> obstacles;
  for (const auto& use : pg::dependants_of(RelationRelationId, table)) {
    const char* column = PG(get_attname(table, static_cast<AttrNumber>(use.refobjsubid), true));
    const std::string user = column != nullptr && displaced.contains(column) ? user_of_column(use) : "";
    if (!user.empty()) obstacles.insert(format("{} depends on column {}", user, pg::quote_name(column)));
  }
  // A column that is dropped and added again would turn NULL in them.
  std::set<std::string> holders;
  if (std::ranges::any_of(wanted, [&](const auto& column) { return displaced.contains(column.plain_name); }))
    collect_holders(PG(get_rel_type_id(table)), holders);
  for (const std::string& holder : holders) obstacles.insert(holder + " stores its rows");
  if (!obstacles.empty()) throw dependants_in_the_way(table, fmt::to_string(fmt::join(obstacles, "\n")));
}

void reshape(Oid table, const std::vector<OutputColumn>& wanted, bool keep_rows,
             void (*execute)(Oid role, const std::string& sql)) {
  const std::vector<OutputColumn> present = columns_of(table);
  if (present == wanted) return;
  // Listing them takes longer than adding a column.
  const bool only_appends = out_of_place(present, wanted).empty();
  const std::vector<Attachment> before = only_appends ? std::vector<Attachment>{} : attachments(table);
  const Oid owner = pg::relation_owner(table);
  const std::string name = pg::relation_name(table);
  // Its name says which positions it is on, and other columns may come to have those.
  refresh::drop_row_index(table);
  try {
    execute(owner, reshaping_sql(name, present, wanted, keep_rows));
  } catch (const pg::Error& error) {
    if (error.sqlstate() != ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST || error.data()->detail == nullptr) throw;
    throw dependants_in_the_way(table, error.data()->detail);
  }
  if (only_appends) return;
  const std::vector<Attachment> after = attachments(table);
  for (const Attachment& attachment : before) {
    if (std::ranges::count(after, attachment) > 0) continue;
    try {
      pg::in_subtransaction([&] { attachment.restore(table, owner); });
    } catch (const pg::Error& error) {
      // Its column is gone, or now of a type that it does not suit.
      const int category = ERRCODE_TO_CATEGORY(error.sqlstate());
      const bool unsuited = category == ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION ||
                            category == ERRCODE_FEATURE_NOT_SUPPORTED;
      if (!unsuited || error.sqlstate() == ERRCODE_INSUFFICIENT_PRIVILEGE) throw;
    }
  }
  if (has_lost_replica_identity(table))
    pg::execute_internal(owner, format("ALTER TABLE {} REPLICA IDENTITY FULL", name));
}

}  // namespace pg_trickle::api
