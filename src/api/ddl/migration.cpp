#include "pg_trickle/api/ddl/migration.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/api/ddl/columns.hpp"
#include "pg_trickle/api/ddl/frozen_columns.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/pg/internals.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/consent.hpp"
#include "pg_trickle/refresh/reconcile.hpp"
#include "pg_trickle/refresh/refresh.hpp"
#include "pg_trickle/refresh/sinks.hpp"
#include "pg_trickle/state/state.hpp"

namespace pg_trickle::api {
namespace {

using catalog::ColumnAddress;
using catalog::Definition;
using fmt::format;

constexpr const char* kHidden = "the error is for its owner to see";

// Zeros for a column that is gone.
std::pair<Oid, Oid> type_and_collation(ColumnAddress column) {
  HeapTuple row = PG(SearchSysCacheCopyAttNum(column.table, column.number));
  if (row == nullptr) return {};
  const auto* attribute = pg::form<FormData_pg_attribute>(row);
  return {attribute->atttypid, attribute->attcollation};
}

// Those of the tables below it too.
std::set<ColumnAddress> columns_named(Oid table, const std::set<std::string>& names) {
  std::set<ColumnAddress> columns;
  for (const Oid member : pg::inheritors(table, NoLock)) {
    for (const std::string& name : names) {
      if (const AttrNumber number = PG(get_attnum(member, name.c_str()))) columns.insert({member, number});
    }
  }
  return columns;
}

void add_upstream(const Definition& definition, std::set<Oid>& found) {
  PG(check_stack_depth());
  for (const Oid table : catalog::upstream_tables(definition)) {
    if (found.insert(table).second) add_upstream(stream_table(table), found);
  }
}

std::string stand_in_for(Oid view) {
  return format("SELECT {}", fmt::join(std::vector<std::string>(columns_of(view).size(), "NULL"), ", "));
}

void refuse_positional_aliases(Query* query, Oid table) {
  pg::walk(pg::node(query), [&](Node* node, int) {
    if (!IsA(node, Query)) return true;
    for (const RangeTblEntry* entry : pg::items<RangeTblEntry>(castNode(Query, node)->rtable)) {
      if ((entry->rtekind == RTE_JOIN || entry->relid == table) && entry->alias != nullptr &&
          entry->alias->colnames != NIL)
        throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "its query names columns by their position");
    }
    return true;
  });
}

// The indexes, constraints and the like that the user has put on these columns.
std::vector<std::string> objects_on_columns(Oid table, const std::set<std::string>& columns) {
  std::set<std::string> found;
  for (const auto& use : pg::dependants_of(RelationRelationId, table)) {
    const char* column = PG(get_attname(table, static_cast<AttrNumber>(use.refobjsubid), true));
    if (column != nullptr && columns.contains(column) &&
        !(use.classid == RelationRelationId && refresh::is_row_index(use.objid)))
      found.insert(pg::described({use.classid, use.objid, use.objsubid}));
  }
  return {found.begin(), found.end()};
}

// Whether nothing differs but the view that holds the query. A rewritten source would.
bool same_dependencies(const analyze::Dependencies& before, Oid old_view, const refresh::Compiled& now) {
  auto then = before.versions;
  auto present = now.dependencies->versions;
  std::erase_if(then, [&](const auto& entry) { return entry.first.object == old_view; });
  std::erase_if(present, [&](const auto& entry) { return entry.first.object == now.definition.query_view; });
  return then == present;
}

// Only type modifiers differ, so the stages keep their files.
void widen_stages(const refresh::Compiled& compiled) {
  const std::vector<Oid> tables = refresh::stage_tables(compiled.definition);
  for (size_t i = 0; i < tables.size() && tables.size() + 1 == compiled.plan().stages.size(); ++i) {
    const delta::Stage& stage = compiled.plan().stages[i];
    std::vector<OutputColumn> wanted;
    for (const delta::ColumnId column : stage.columns) {
      const delta::Type& type = compiled.plan().query.type(column);
      wanted.push_back({delta::stored_name(stage, column), type.name + type.collate});
    }
    if (pg::relation_owner(tables[i]) == compiled.owner) cast_columns(tables[i], wanted);
  }
}

// As from the parser or ALTER TABLE, which speak of objects. Whatever evaluates an expression can quote a
// value.
bool is_structural(const pg::Error& error) {
  const std::string_view raised_in = error.data()->filename != nullptr ? error.data()->filename : "";
  return (raised_in.starts_with("parse_") || raised_in == "tablecmds.c") &&
         (error.sqlstate() == ERRCODE_FEATURE_NOT_SUPPORTED ||
          error.sqlstate() == ERRCODE_UNDEFINED_FUNCTION);
}

}  // namespace

std::set<Oid> column_readers(Oid table, const std::set<std::string>& columns) {
  std::set<Oid> readers;
  for (const ColumnAddress column : columns_named(table, columns)) readers.merge(catalog::readers_of(column));
  return readers;
}

std::set<Oid> tables_derived_from(Oid table, const std::set<std::string>& columns) {
  if (columns.empty()) return {};
  std::set<Oid> found = column_readers(table, columns);
  const std::vector<Oid> members = pg::inheritors(table, NoLock);
  // A whole row or a function's body uses a column without naming it.
  const auto captures_one = [&](const auto& need) {
    return std::ranges::count(members, need.first.relid) > 0 &&
           std::ranges::any_of(columns, [&](const auto& name) {
             return need.second.contains(PG(get_attnum(need.first.relid, name.c_str())));
           });
  };
  const std::vector<state::State> states = state::all_states();
  for (const state::State& state : states) {
    if (std::ranges::any_of(state.needs, captures_one)) found.insert(state.table);
  }
  for (const Definition& definition : catalog::all_definitions()) {
    std::set<Oid> upstream;
    add_upstream(definition, upstream);
    if (std::ranges::find_first_of(upstream, found) != upstream.end()) found.insert(definition.table);
  }
  for (const state::State& state : states) {
    if (state.gap == catalog::Gap{catalog::Gap::NotFilled}) found.erase(state.table);
  }
  return found;
}

// An error can quote the data of a table that the migration's role has no right to.
void Migration::on_behalf_of(Oid table, const std::function<void()>& step) const {
  const std::string name = pg::relation_name(table);
  const bool own = owns(table);
  try {
    step();
  } catch (const pg::Error& error) {
    const bool shown = own || immediate::quotes_no_rows(error) || is_structural(error);
    if (!own) error.data()->context = nullptr;
    if (shown &&
        (!pg::is_query_error(error) || std::string_view(error.what()).starts_with("cannot " + change_)))
      throw;
    const char* detail = error.data()->detail;
    throw pg::Error(
        error.sqlstate(),
        format("cannot {} because of stream table {}: {}", change_, name, shown ? error.what() : kHidden),
        shown && detail != nullptr ? detail : "",
        dynamic_cast<const Refusal*>(&error) != nullptr
            ? error.data()->hint
            : "Drop any view or key named here, or first give the stream table a query that "
              "suits the change, with "
              "pgtrickle.alter_stream_table().");
  }
}

void Migration::release_readers(Oid table, const std::set<std::string>& columns) {
  for (const Oid reader : column_readers(table, columns)) {
    lock_against_refreshes(reader);
    if (catalog::find_definition(reader)) on_behalf_of(reader, [&] { release(reader); });
  }
}

void Migration::alter(Oid table, const std::set<std::string>& columns,
                      const std::function<void()>& statement) {
  Assert(pg::holds_lock(table, AccessExclusiveLock));
  release_readers(table, columns);
  const std::set<ColumnAddress> retyped = columns_named(table, columns);
  for (const auto& entry : released_) {
    const ObjectAddress view{RelationRelationId, entry.second.definition.query_view, 0};
    for (const auto& input : entry.second.inputs) {
      const ObjectAddress column{RelationRelationId, input.first.table, input.first.number};
      if (!retyped.contains(input.first)) PG(recordDependencyOn(&view, &column, DEPENDENCY_NORMAL));
    }
  }
  PG(CommandCounterIncrement());
  statement();
  PG(CommandCounterIncrement());
  for (const auto& entry : released_)
    PG(deleteDependencyRecordsForClass(RelationRelationId, entry.second.definition.query_view,
                                       RelationRelationId, DEPENDENCY_NORMAL));
  PG(CommandCounterIncrement());
  rebind_readers();
  refill_readers();
}

void Migration::release(Oid table) {
  Reader& reader = released_[table];
  reader.definition = stream_table(table);
  refresh::require_accepted_authors(reader.definition);
  reader.trusted = TrustedObjects(reader.definition);
  // A * in the user's text would follow columns that move.
  if (reordered_ == InvalidOid && is_as_typed(reader.definition, reader.trusted)) {
    reader.query = reader.definition.typed_query;
  } else {
    reader.query = print_query(reader.definition);
    reader.lost_casts.emplace(reader.definition);
  }
  reader.frozen_rows = frozen::count_rows(reader.definition);
  reader.dependencies = analyze::dependencies_of(reader.definition.query_view);
  for (const ColumnAddress column : catalog::columns_read(reader.definition))
    reader.inputs[column] = type_and_collation(column);
  add_upstream(reader.definition, reader.upstream);
  const Oid view = reader.definition.query_view;
  pg::replace_view_query(view, analyze_again(reader.definition, stand_in_for(view), reader.trusted));
}

void Migration::rebind_readers() {
  // A table that reads two changed ones, as at the foot of a diamond, must wait for both.
  const auto waits = [&](const auto& entry) {
    return std::ranges::any_of(entry.second.upstream, [&](Oid table) { return released_.contains(table); });
  };
  while (!released_.empty()) {
    const auto next = std::ranges::min_element(released_, {}, waits);
    auto entry = released_.extract(next);
    if (catalog::find_definition(entry.key())) on_behalf_of(entry.key(), [&] { rebind(entry.mapped()); });
  }
}

void Migration::refill_readers() {
  // A table has more above it than any of those has, so each comes after what it reads.
  std::multimap<size_t, Oid> in_order;
  for (const Oid table : std::exchange(outdated_, {})) {
    const auto definition = catalog::find_definition(table);
    if (!definition) continue;
    std::set<Oid> upstream;
    add_upstream(*definition, upstream);
    in_order.emplace(upstream.size(), table);
  }
  for (const auto& entry : in_order) {
    const Oid table = entry.second;
    on_behalf_of(table, [&] { immediate::hiding_errors(table, [&] { refresh::refresh(table, {}); }); });
  }
}

// The rows stay, converted, and the next refresh rebuilds them: a rebuild now would keep the source locked.
// Only rows that no assignment cast converts must go, and then the result is false.
bool Migration::retype_columns(Definition& definition, Query* query, const Reader& reader) {
  const std::vector<OutputColumn> wanted = columns_of(query);
  const std::vector<OutputColumn> present = columns_of(definition.table);
  std::set<std::string> changed;
  for (const TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
    if (entry->resjunk || wanted.at(entry->resno - 1) == present.at(entry->resno - 1)) continue;
    changed.insert(entry->resname);
    reader.trusted.check_retyping(PG(get_attnum(definition.table, entry->resname)),
                                  PG(exprType(pg::node(entry->expr))));
  }
  if (changed.empty()) return true;
  try {
    refuse_losing_frozen_values(definition, wanted);
  } catch (const pg::Error& error) {
    if (error.sqlstate() != ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE) throw;
    throw Refusal(error.sqlstate(), error.what(), error.data()->detail, error.data()->hint);
  }
  lock_with_readers(definition.table, changed);
  release_readers(definition.table, changed);
  const auto failure =
      pg::query_error_in([&] { pg::in_subtransaction([&] { cast_columns(definition.table, wanted); }); });
  if (!failure) return true;
  if (reader.frozen_rows > 0) {
    throw Refusal(
        failure->sqlstate(),
        format("its frozen rows do not convert ({})", owns(definition.table) ? failure->what() : kHidden), "",
        "Correct or delete those rows first, or choose a type that they can be assigned to.");
  }
  // The watermark stands, so that erased rows stay erased. It comes back when the definition is stored.
  definition.frozen_at = catalog::find_watermark(definition).value_or(0);
  catalog::forget_watermark(definition.table);
  const std::vector<std::string> users = objects_on_columns(definition.table, changed);
  try {
    empty_and_retype(definition.table, wanted);
  } catch (const pg::Error& error) {
    if (users.empty() ||
        (error.sqlstate() != ERRCODE_UNDEFINED_FUNCTION && error.sqlstate() != ERRCODE_DATATYPE_MISMATCH))
      throw;
    throw Refusal(error.sqlstate(), error.what(),
                  format("The columns are used by {}.", fmt::join(users, ", ")),
                  "Drop whichever does not suit the new type, and create it again afterwards.");
  }
  return false;
}

void Migration::rebind(Reader& reader) {
  Definition definition = stream_table(reader.definition.table);
  bool leaves_own_type = false;
  bool owner_chose_type = false;
  for (const auto& [column, before] : reader.inputs) {
    const Oid type = type_and_collation(column).first;
    if (type == before.first) continue;
    if (type != InvalidOid && owns(definition.table)) {
      reader.trusted.add_type(type);
      owner_chose_type = true;
    }
    leaves_own_type = leaves_own_type || !analyze::is_builtin(before.first);
  }
  Query* query = analyze_again(definition, reader.query, reader.trusted);
  if (reordered_ != InvalidOid) refuse_positional_aliases(query, reordered_);
  if (reader.lost_casts && reader.lost_casts->matter_to(query)) {
    throw Refusal(
        ERRCODE_FEATURE_NOT_SUPPORTED, "its query could change its meaning",
        "PostgreSQL keeps no cast to a value's own type, and the new types may need one.",
        reordered_ != InvalidOid
            ? "Add columns and change types in separate statements, or first give it a query without such "
              "casts."
            : "First give it its query again, with any such casts, by pgtrickle.alter_stream_table(). "
              "pgtrickle.pgt_stream_tables has the query without them.");
  }
  const bool rows_kept = retype_columns(definition, query, reader);
  pg::replace_view_query(definition.query_view, query);
  catalog::store_properties(definition);
  catalog::refuse_cycles(definition);
  if (owner_chose_type) refresh::accept_authors(definition);

  const auto compiled = refresh::compile(definition);
  frozen::check_condition(*compiled);
  refuse_thawing(definition, reader.frozen_rows);
  state::State state = state::find_state(definition.table).value_or(state::State{definition.table});
  const auto retyped = std::ranges::find_if(
      reader.inputs, [](const auto& input) { return type_and_collation(input.first) != input.second; });
  if (rows_kept && retyped == reader.inputs.end() && state.recorded == reader.dependencies->digest() &&
      state.implicit == compiled->analysis.implicit.digest() &&
      same_dependencies(*reader.dependencies, reader.definition.query_view, *compiled)) {
    if (state.layout == compiled->layout) widen_stages(*compiled);
    remember_dependencies(state, *compiled->dependencies, compiled->analysis.implicit);
  } else {
    refresh::discard_queue(state);
    if (!state.has_certain_gap() || state.gap == catalog::Gap{catalog::Gap::TableTruncated}) {
      state.gap = {catalog::Gap::Redefined,
                   "a column of " + (retyped != reader.inputs.end() ? pg::relation_name(retyped->first.table)
                                                                    : std::string("a source"))};
    }
  }
  // New stages take many locks, and can wait for the rebuild, unless the old stand in the way of DROP TYPE.
  if (!state.gap || leaves_own_type) refresh::reconcile(*compiled, state);
  state::save(state);
  if (!rows_kept && state.gap != catalog::Gap{catalog::Gap::NotFilled}) outdated_.insert(definition.table);
}

}  // namespace pg_trickle::api
