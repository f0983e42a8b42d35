#include "pg_trickle/refresh/reconcile.hpp"

#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/delta/indexes.hpp"
#include "pg_trickle/delta/sql.hpp"
#include "pg_trickle/frozen/definition.hpp"
#include "pg_trickle/frozen/erasures.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/exclusive_lock.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/retired_indexes.hpp"
#include "pg_trickle/pg/rows.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::refresh {
namespace {

using catalog::Definition;
using delta::operator+;
using fmt::format;

constexpr std::string_view kGuard = "pgtrickle_guard";
constexpr std::string_view kRowIndexPrefix = "pgtrickle_";

constexpr size_t kShapeDigits = 8;

constexpr int64 kCleaningTime = 5 * USECS_PER_SEC;

struct Guard {
  bool exists = false;
  bool enabled = false;
  TransactionId version = InvalidTransactionId;
};

Guard find_guard(Oid table) {
  Guard guard;
  pg::scan(TriggerRelationId, TriggerRelidNameIndexId, {table}, nullptr, [&](Relation, HeapTuple tuple) {
    const auto* trigger = pg::form<FormData_pg_trigger>(tuple);
    if (NameStr(trigger->tgname) != kGuard) return;
    guard = {true, trigger->tgenabled == TRIGGER_FIRES_ALWAYS, HeapTupleHeaderGetRawXmin(tuple->t_data)};
  });
  return guard;
}

TransactionId ensure_guard(Oid table) {
  const Guard guard = find_guard(table);
  if (guard.enabled) return guard.version;
  pg::execute_as_store_owner(
      format("CREATE OR REPLACE TRIGGER {0} BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON {1} "
             "EXECUTE FUNCTION pgtrickle_store.guard(); ALTER TABLE {1} ENABLE ALWAYS TRIGGER {0}",
             kGuard, pg::relation_name(table)));
  return find_guard(table).version;
}

int64 storage_of(Oid table, const std::vector<Oid>& stages, TransactionId (*guard_version)(Oid)) {
  uint64 fingerprint = guard_version(table);
  uint64 files = 0;
  for (const Oid stage : stages) {
    if (const pg::CatalogRow<FormData_pg_class> row(RELOID, stage); row) files += row->relfilenode;
    fingerprint = hash_combine64(fingerprint, guard_version(stage));
  }
  return static_cast<int64>(fingerprint + files);
}

std::string tablespace_of(Oid table) { return pg::tablespace_clause(PG(get_rel_tablespace(table))); }

// Such a publication takes in every logged table, and its subscribers would stop at the first that they lack.
bool store_is_published() {
  const Oid store = pg::store_schema();
  return PG(GetAllTablesPublications() != NIL || GetSchemaPublications(store) != NIL);
}

// What follows CREATE INDEX ON table, around its tablespace, for the row index, the others and then the
// optional ones.
std::vector<std::pair<std::string, std::string>> index_definitions(const delta::Stage& stage,
                                                                   const delta::Strings& names) {
  delta::Strings columns;
  for (const delta::ColumnId column : stage.row_index.columns)
    columns.push_back(names[stage.position(column)]);
  if (!columns.empty() || stage.row_index.then.empty())
    columns = delta::locate(stage.row_index.kind, columns);
  for (const delta::SortKey& key : stage.row_index.then)
    columns.push_back(names[stage.position(key.column)] + key.direction());
  std::vector<std::pair<std::string, std::string>> definitions{{"(" + delta::joined(columns) + ")", ""}};
  for (const auto* indexes : {&stage.indexes, &stage.optional_indexes}) {
    for (const delta::Index& index : *indexes)
      definitions.push_back(delta::index_definition(stage, index, names));
  }
  return definitions;
}

// Each name says what its index is on, so a restored one is recognised and an outdated one is not.
delta::Strings index_suffixes(const Compiled& compiled, size_t position) {
  const delta::Stage& stage = compiled.plan().stages[position];
  const size_t number = position + 1 == compiled.plan().stages.size() ? 0 : position + 1;
  delta::Strings positions;
  while (positions.size() < stage.columns.size()) positions.push_back(std::to_string(positions.size()));
  delta::Strings suffixes;
  for (const auto& [keys, predicate] : index_definitions(stage, positions)) {
    auto shape = static_cast<uint32>(pg::text_hash(format("{} {}{}", number, keys, predicate)));
    for (const delta::ColumnId column :
         keys.find("key_hash") != std::string::npos ? stage.columns : delta::ColumnList{})
      shape += compiled.plan().query.type(column).hash_version;
    suffixes.push_back(format("_{:0{}x}", shape, kShapeDigits));
  }
  return suffixes;
}

Oid find_row_index(const Compiled& compiled, size_t position) {
  const std::string suffix = index_suffixes(compiled, position)[0];
  for (const Oid index : pg::indexes_of(compiled.storage.tables[position])) {
    if (is_row_index(index) && std::string_view(PG(get_rel_name(index))).ends_with(suffix) &&
        PG(get_index_isvalid(index)))
      return index;
  }
  return InvalidOid;
}

Oid ensure_indexes(Compiled& compiled, size_t position, std::optional<bool> optional_wanted);

// That locks the stream table's readers out, so it is put off until the rebuild is over. If they leave no
// moment for it, the index stays until the table is next reconciled.
void drop_outdated_index(Oid table) {
  const auto definition = catalog::find_definition(table);
  if (!definition) return;
  pg::succeeds([&] {
    const auto compiled = compile(*definition);
    if (compiled->storage.tables.empty() || !pg::try_lock_exclusively({table})) return;
    ensure_indexes(*compiled, compiled->plan().stages.size() - 1, std::nullopt);
  });
}

// Returns the row index. The optional ones stay as they are, unless it is said whether they are wanted.
Oid ensure_indexes(Compiled& compiled, size_t position, std::optional<bool> optional_wanted) {
  const delta::Stage& stage = compiled.plan().stages[position];
  const Oid table = compiled.storage.tables[position];
  const delta::Strings suffixes = index_suffixes(compiled, position);
  const size_t required = suffixes.size() - stage.optional_indexes.size();
  // A retired index holds the name that its successor needs.
  if (!stage.optional_indexes.empty())
    pg::drop_retired_indexes(table, is_row_index, optional_wanted.value_or(false));
  const bool has_readers = table == compiled.definition.table && !pg::holds_lock(table, AccessExclusiveLock);
  std::map<std::string, Oid> found;
  for (const Oid index : pg::indexes_of(table)) {
    if (!is_row_index(index)) continue;
    const std::string name = PG(get_rel_name(index));
    const std::string suffix = name.substr(name.rfind('_'));
    const bool is_outdated = std::ranges::count(suffixes, suffix) == 0;
    if (is_outdated && has_readers) {
      maintenance::do_at_commit([table] { drop_outdated_index(table); });
    } else if (is_outdated || !PG(get_index_isvalid(index)) || !found.emplace(suffix, index).second) {
      pg::execute_as_store_owner("DROP INDEX " + pg::relation_name(index));
    }
  }
  for (size_t i = required; i < suffixes.size() && !optional_wanted.value_or(true); ++i) {
    if (const auto index = found.extract(suffixes[i])) pg::retire_index(table, index.mapped());
  }
  const pg::LocalSettings settings;
  pg::fit_bulk_work_to_budget(settings);
  const auto definitions = index_definitions(stage, stage.column_names);
  for (size_t i = 0; i < (optional_wanted.value_or(false) ? suffixes.size() : required); ++i) {
    if (found.contains(suffixes[i])) continue;
    const std::string name =
        format("{}{}{}", kRowIndexPrefix, catalog::store_name(compiled.definition), suffixes[i]);
    pg::execute_as_store_owner(format("CREATE INDEX {} ON {} {}{}{}", pg::quote_name(name), stage.table,
                                      definitions[i].first, tablespace_of(table), definitions[i].second));
    found[suffixes[i]] = PG(get_relname_relid(name.c_str(), get_rel_namespace(table)));
  }
  if (!stage.optional_indexes.empty())
    compiled.storage.optional_indexes[position].exist = found.size() == definitions.size();
  return found[suffixes[0]];
}

bool stages_fit(const Compiled& compiled) {
  const delta::Plan& plan = compiled.plan();
  const std::vector<Oid> tables = stage_tables(compiled.definition);
  if (tables.size() + 1 != plan.stages.size()) return false;
  for (size_t i = 0; i < tables.size(); ++i) {
    const pg::OpenRelation table(tables[i], AccessShareLock);
    const delta::ColumnList& columns = plan.stages[i].columns;
    if (table->rd_att->natts != std::ssize(columns) || table->rd_rel->relowner != compiled.owner)
      return false;
    for (int k = 0; k < table->rd_att->natts; ++k) {
      const auto* column = TupleDescAttr(table->rd_att, k);
      const delta::Type& type = plan.query.type(columns[k]);
      if (column->attisdropped || type.name != pg::type_name(column->atttypid, column->atttypmod) ||
          type.collate != pg::collate_clause(column->atttypid, column->attcollation)) {
        return false;
      }
    }
  }
  return true;
}

void create_stages(const Compiled& compiled) {
  const delta::Plan& plan = compiled.plan();
  drop_stages(compiled.definition);
  const std::string tablespace = tablespace_of(compiled.definition.table);
  for (const delta::Stage& stage : std::span(plan.stages).first(plan.stages.size() - 1)) {
    delta::Strings columns;
    for (const delta::ColumnId column : stage.columns) {
      const delta::Type& type = plan.query.type(column);
      columns.push_back(format("{} {}{}", delta::stored_name(stage, column), type.name, type.collate));
    }

    pg::execute_as_store_owner(format(
        "CREATE {} TABLE {} ({}) WITH (fillfactor = {}){}", store_is_published() ? "UNLOGGED" : "",
        stage.table, delta::joined(columns), stage.rule.traits().updates_in_place ? 90 : 100, tablespace));
  }
  for (const Oid stage : stage_tables(compiled.definition)) {
    pg::revoke_all(stage);
    pg::execute_as_store_owner(
        format("ALTER TABLE {} OWNER TO {}", pg::relation_name(stage), pg::role_name(compiled.owner)));
  }
}

}  // namespace

bool is_row_index(Oid index) {
  const pg::CatalogRow<FormData_pg_class> row(RELOID, index);
  const std::string_view name = row ? NameStr(row->relname) : "";
  return name.starts_with(kRowIndexPrefix) && name.find("_query") != std::string_view::npos &&
         name.rfind('_') + 1 + kShapeDigits == name.size();
}

void drop_row_index(Oid table) {
  for (const Oid index : pg::indexes_of(table)) {
    if (is_row_index(index)) pg::execute_as_store_owner("DROP INDEX " + pg::relation_name(index));
  }
}

bool has_guard(Oid table) { return find_guard(table).exists; }

// Anyone can give a trigger that name, on a table that could never be a stream table.
bool lacks_definition(Oid table) { return has_guard(table) && could_take_definition(table); }

bool could_take_definition(Oid table) {
  return !catalog::find_definition(table) && PG(get_rel_namespace(table)) != pg::store_schema() &&
         PG(get_rel_relkind(table) == RELKIND_RELATION &&
            get_rel_persistence(table) == RELPERSISTENCE_PERMANENT && !has_superclass(table) &&
            !has_subclass(table));
}

std::vector<Oid> stage_tables(const Definition& definition) {
  const std::string base = catalog::store_name(definition);
  std::vector<Oid> tables;
  while (const Oid table = pg::store_relation(format("{}_{}", base, tables.size() + 1)))
    tables.push_back(table);
  return tables;
}

int64 storage_version(const Definition& definition) {
  return storage_of(definition.table, stage_tables(definition),
                    [](Oid table) { return find_guard(table).version; });
}

void adopt_store_objects(const Definition& definition) {
  catalog::tie_to_table(definition.query_view, definition.table);
  catalog::tie_to_table(definition.properties_view, definition.table);
  const Oid owner = pg::relation_owner(definition.table);
  // A stage can hold more than the stream table shows, and an earlier owner's triggers and indexes.
  const auto is_owners = [&](Oid stage) { return pg::relation_owner(stage) == owner; };
  if (!std::ranges::all_of(stage_tables(definition), is_owners)) drop_stages(definition);
  for (const Oid stage : stage_tables(definition)) {
    catalog::tie_to_table(stage, definition.table);
  }
  frozen::adopt_erasure_log(definition);
}

// Row security with no policy leaves the rows to the owner, even against pg_read_all_data. pg_stats looks for
// it on an index itself.
void hide_stages(const Definition& definition) {
  for (const Oid stage : stage_tables(definition)) {
    for (const Oid relid : std::vector{stage} + pg::indexes_of(stage))
      pg::set_flag(relid, &FormData_pg_class::relrowsecurity);
  }
}

void match_publications(const Definition& definition) {
  const bool published = store_is_published();
  for (const Oid stage : stage_tables(definition) + std::vector{frozen::ErasureLog(definition).table()}) {
    if (stage == InvalidOid || published == pg::is_unlogged(stage)) continue;
    pg::execute_internal(pg::relation_owner(stage), format("ALTER TABLE {} SET {}", pg::relation_name(stage),
                                                           published ? "UNLOGGED" : "LOGGED"));
  }
}

void drop_stages(const Definition& definition) {
  for (const Oid stage : stage_tables(definition))
    pg::execute_as_store_owner("DROP TABLE " + pg::relation_name(stage) + " CASCADE");
}

bool being_restored(const Definition& definition) {
  static auto* unguarded_since = new std::map<Oid, TimestampTz>;
  const bool guarded = has_guard(definition.table);
  if (guarded) unguarded_since->erase(definition.table);
  if (!state::find_state(definition.table)) {
    if (!guarded || std::ranges::none_of(pg::indexes_of(definition.table), is_row_index) ||
        !std::ranges::all_of(stage_tables(definition), has_guard)) {
      return true;
    }
  } else if (guarded) {
    return false;
  } else {
    // A restore that cleans first drops the guard, and the rest soon after. Otherwise the guard is repaired.
    const TimestampTz now = GetCurrentTimestamp();
    if (now - unguarded_since->try_emplace(definition.table, now).first->second < kCleaningTime) return true;
  }
  // A parallel restore creates the stages' indexes and loads their rows in no set order.
  const pg::RunAs store_owner(pg::store_owner());
  return !pg::select_latest(
              "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = "
              "'pg_restore'")
              .empty();
}

void set_optional_indexes(Compiled& compiled, size_t stage, bool wanted) {
  // Should the transaction roll back, the next refresh must look again.
  compiled.storage.reconciled.reset();
  ensure_indexes(compiled, stage, wanted);
  hide_stages(compiled.definition);
}

bool locate_stages(Compiled& compiled) {
  const auto try_lock = [](const std::vector<Oid>& relations) {
    return std::ranges::all_of(
        relations, [](Oid relid) { return PG(ConditionalLockRelationOid(relid, AccessShareLock)); });
  };
  const auto is_known = [&] { return compiled.storage.located && compiled.storage.located->is_current(); };
  if (is_known() && try_lock(compiled.storage.tables) && try_lock(compiled.storage.row_indexes) && is_known())
    return true;
  compiled.storage.located.reset();
  pg::Watch watch;
  const Oid table = compiled.definition.table;
  const std::vector<Oid> stages = stage_tables(compiled.definition);
  if (!try_lock(stages) || stages != stage_tables(compiled.definition) || !stages_fit(compiled)) return false;
  compiled.storage.version = storage_version(compiled.definition);
  compiled.storage.tables = stages + std::vector{table};
  compiled.storage.row_indexes.clear();
  for (size_t i = 0; i <= stages.size(); ++i) {
    watch.relation(compiled.storage.tables[i]);
    compiled.storage.row_indexes.push_back(find_row_index(compiled, i));
  }
  if (std::ranges::count(compiled.storage.row_indexes, InvalidOid) > 0 ||
      !try_lock(compiled.storage.row_indexes))
    return false;
  compiled.storage.located = std::move(watch);
  return true;
}

void reconcile(Compiled& compiled, State& state) {
  const auto is_known = [&] {
    return compiled.storage.reconciled && compiled.storage.reconciled->is_current() &&
           state.layout == compiled.layout && state.storage == compiled.storage.version;
  };
  // Until a stage is locked, REINDEX CONCURRENTLY can replace its row index.
  for (const Oid stage : is_known() ? compiled.storage.tables : std::vector<Oid>{})
    PG(LockRelationOid(stage, RowExclusiveLock));
  if (is_known()) return;
  compiled.storage.reconciled.reset();
  compiled.storage.located.reset();
  pg::Watch watch;
  watch.publications();
  const Definition& definition = compiled.definition;
  const std::vector<delta::Stage>& stages = compiled.plan().stages;
  // The rebuild after a restore weighs freezing rows by the counts in their stages.
  const bool is_restored = state.layout == 0 && !state.gap && !definition.frozen_where.empty();
  const bool are_new = (state.layout != compiled.layout && !is_restored) || !stages_fit(compiled);
  if (are_new) create_stages(compiled);
  if (!state.has_certain_gap() && state.frontier && state.layout != compiled.layout)
    state.gap = {catalog::Gap::PlanChanged};
  state.layout = compiled.layout;
  frozen::reconcile_key(compiled, state);
  for (const Oid table : catalog::upstream_tables(definition)) {
    if (const auto upstream = catalog::find_definition(table)) watch.relation(upstream->properties_view);
  }
  watch.relation(definition.properties_view);
  adopt_store_objects(definition);
  match_publications(definition);
  compiled.storage.tables = stage_tables(definition);
  frozen::ensure_guard(definition);
  for (const Oid stage : compiled.storage.tables) PG(LockRelationOid(stage, RowExclusiveLock));
  compiled.storage.version = storage_of(definition.table, compiled.storage.tables, ensure_guard);
  compiled.storage.tables.push_back(definition.table);
  compiled.storage.row_indexes.clear();
  // The reads of an IMMEDIATE table apply small changes, however large its refreshes are.
  const auto optional_wanted =
      are_new || definition.mode == catalog::Mode::Immediate ? std::optional(true) : std::nullopt;
  for (size_t i = 0; i < stages.size(); ++i)
    compiled.storage.row_indexes.push_back(ensure_indexes(compiled, i, optional_wanted));
  hide_stages(definition);
  for (const Oid table : compiled.storage.tables) watch.relation(table);
  compiled.storage.reconciled = std::move(watch);
}

}  // namespace pg_trickle::refresh
