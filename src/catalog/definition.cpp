
#include "pg_trickle/catalog/definition.hpp"

#include <sstream>

#include "pg_trickle/analyze/dependencies.hpp"
#include "pg_trickle/catalog/constants.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::catalog {
namespace {

DefinitionListener definition_listener = nullptr;

// Only the extension creates views in the store schema, so these can be trusted.
bool is_properties_view(Oid relid) {
  const pg::CatalogRow<FormData_pg_class> view(RELOID, relid);
  return view && view->relkind == RELKIND_VIEW && view->relnamespace == pg::store_schema() &&
         std::string_view(NameStr(view->relname)).ends_with("_of");
}

// The halves of each pair stand in turn.
std::vector<std::pair<std::string, std::string>> pairs_in(const Constants& properties, const char* name) {
  const pg::Value array = properties.find(name, TEXTARRAYOID);
  const std::vector<std::string> texts = array ? pg::texts_of(*array) : std::vector<std::string>{};
  std::vector<std::pair<std::string, std::string>> pairs;
  for (size_t i = 0; i + 1 < texts.size(); i += 2) pairs.emplace_back(texts[i], texts[i + 1]);
  return pairs;
}

// A property that the view lacks has its default, so a definition outlives the release that wrote it.
std::optional<Definition> read_properties(Oid view) {
  if (!is_properties_view(view)) return std::nullopt;
  const Constants properties(view);
  const pg::Value table = properties.find("stream_table", REGCLASSOID);
  const pg::Value query = properties.find("query", REGCLASSOID);
  if (!table || !query) return std::nullopt;
  Definition definition{DatumGetObjectId(*table), DatumGetObjectId(*query), view,
                        properties.text("schedule", "calculated")};
  for (const Mode mode : {Mode::Differential, Mode::Full, Mode::Immediate}) {
    if (properties.text("refresh_mode", "") == mode_name(mode)) definition.mode = mode;
  }
  definition.progressive = properties.flag("progressive");
  definition.suspended = properties.flag("suspended");
  definition.pinned_settings = pairs_in(properties, "pinned_settings");
  definition.source_names = pairs_in(properties, "source_names");
  definition.typed_query = properties.text("typed_query", "");
  definition.frozen_where = properties.text("frozen_where", "");
  definition.frozen_at = DatumGetInt64(properties.find("frozen_at", INT8OID).value_or(0));
  definition.doubted_from = DatumGetInt64(properties.find("doubted_from", INT8OID).value_or(0));
  definition.doubted_to = DatumGetInt64(properties.find("doubted_to", INT8OID).value_or(0));
  std::istringstream key(properties.text("key", ""));
  for (int position = 0; key >> position;) definition.key.push_back(position);
  definition.erasure_key = properties.text("erasure_key", "");
  if (properties.flag("has_consent")) definition.consent = pairs_in(properties, "consent");
  definition.rewrite = properties.flag("rewrite");
  return definition;
}

// The views that name the table as a whole, or one of its columns. Without a column, they may do either.
std::vector<Oid> views_of(Oid table, std::optional<int> column = 0) {
  std::vector<Oid> views;
  std::set<Oid> rules;
  for (const auto& use : pg::dependants_of(RelationRelationId, table)) {
    if (use.classid != RewriteRelationId || (column && use.refobjsubid != *column)) continue;
    if (!rules.insert(use.objid).second) continue;
    for (const auto& rule : pg::forms<FormData_pg_rewrite>(RewriteRelationId, RewriteOidIndexId, {use.objid}))
      views.push_back(rule.ev_class);
  }
  return views;
}

std::optional<Definition> load(Oid table) {
  for (const Oid view : views_of(table)) {
    auto candidate = read_properties(view);
    if (candidate && candidate->table == table) return candidate;
  }
  return std::nullopt;
}

// `entered` says of each table whether the walk is still below it.
void walk_upstream(const Definition& definition, std::map<Oid, bool>& entered) {
  PG(check_stack_depth());
  entered[definition.table] = true;
  for (const Oid table : upstream_tables(definition)) {
    if (!entered.contains(table)) {
      if (const auto upstream = find_definition(table)) walk_upstream(*upstream, entered);
    } else if (entered[table]) {
      throw pg::Error(ERRCODE_INVALID_RECURSION,
                      fmt::format("stream table {} would depend on itself", pg::relation_name(table)),
                      fmt::format("The cycle closes through {}.", pg::relation_name(definition.table)),
                      "Use WITH RECURSIVE within one query instead.");
    }
  }
  entered[definition.table] = false;
}

}  // namespace

const char* mode_name(Mode mode) {
  return std::array{"AUTO", "DIFFERENTIAL", "FULL", "IMMEDIATE"}.at(static_cast<size_t>(mode));
}

std::optional<Definition> find_definition(Oid table) {
  static pg::Cache<Oid, std::optional<Definition>> cache;
  return cache.get(table, [&](pg::Watch& watch) {
    auto definition = load(table);
    // tie_to_table() invalidates a table that gains a definition.
    watch.relation(table);
    if (definition) watch.relation(definition->properties_view);
    return definition;
  });
}

std::optional<Definition> find_definition_to_print(Oid table) {
  for (Oid locked = InvalidOid;;) {
    auto definition = find_definition(table);
    if (!definition || definition->query_view == locked) return definition;
    locked = definition->query_view;
    PG(LockRelationOid(locked, AccessShareLock));
  }
}

std::vector<Definition> all_definitions() {
  static pg::Cache<Oid, std::optional<Definition>> by_view;
  std::vector<Definition> definitions;
  const Oid schema = pg::store_schema();
  if (schema == InvalidOid) return definitions;
  for (const auto& member : pg::dependants_of(NamespaceRelationId, schema)) {
    if (member.classid != RelationRelationId) continue;
    auto definition = by_view.get(member.objid, [&](pg::Watch& watch) {
      watch.relation(member.objid);
      return read_properties(member.objid);
    });
    if (definition) definitions.push_back(std::move(*definition));
  }
  std::ranges::sort(definitions, {}, &Definition::table);
  return definitions;
}

Oid table_described_by(Oid view) {
  const auto definition = read_properties(view);
  return definition ? definition->table : InvalidOid;
}

Oid stream_table_of(Oid store_relation) {
  for (const auto& need : pg::needs_of(RelationRelationId, store_relation)) {
    if (need.refclassid == RelationRelationId && need.deptype == DEPENDENCY_AUTO) return need.refobjid;
  }
  return InvalidOid;
}

std::vector<Oid> tables_read(const Definition& definition) {
  const auto dependencies = analyze::dependencies_of(definition.query_view);
  return {dependencies->tables.begin(), dependencies->tables.end()};
}

std::vector<Oid> upstream_tables(const Definition& definition) {
  std::vector<Oid> tables = tables_read(definition);
  std::erase_if(tables, [](Oid table) { return !find_definition(table); });
  return tables;
}

std::set<ColumnAddress> columns_read(const Definition& definition) {
  std::set<ColumnAddress> columns;
  const Oid view = definition.query_view;
  for (const auto& rule :
       pg::forms<FormData_pg_rewrite>(RewriteRelationId, RewriteRelRulenameIndexId, {view})) {
    for (const auto& need : pg::needs_of(RewriteRelationId, rule.oid)) {
      if (need.refclassid == RelationRelationId && need.refobjid != view)
        columns.insert({need.refobjid, static_cast<AttrNumber>(need.refobjsubid)});
    }
  }
  return columns;
}

std::set<Oid> readers_of(ColumnAddress column) {
  std::set<Oid> readers;
  for (const Oid view : views_of(column.table, column.number)) {
    const auto definition = find_definition(stream_table_of(view));
    if (definition && definition->query_view == view) readers.insert(definition->table);
  }
  return readers;
}

std::set<Oid> readers_through_views(Oid relation) {
  const Oid store = pg::store_schema();
  std::set<Oid> readers;
  std::set<Oid> seen;
  for (std::vector<Oid> open{relation}; !open.empty() && store != InvalidOid;) {
    const std::vector<Oid> views = views_of(open.back(), std::nullopt);
    open.pop_back();
    for (const Oid view : views) {
      if (!seen.insert(view).second || PG(get_rel_relkind(view)) != RELKIND_VIEW) continue;
      if (PG(get_rel_namespace(view)) != store) {
        open.push_back(view);
      } else if (const auto definition = find_definition(stream_table_of(view));
                 definition && definition->query_view == view) {
        readers.insert(definition->table);
      }
    }
  }
  return readers;
}

void refuse_cycles(const Definition& definition) {
  std::map<Oid, bool> entered;
  walk_upstream(definition, entered);
}

std::string store_name(const Definition& definition) {
  const pg::CatalogRow<FormData_pg_class> view(RELOID, definition.query_view);
  return view ? NameStr(view->relname) : "";
}

void listen_for_definitions(DefinitionListener listener) { definition_listener = listener; }

void announce_definition(Oid table) {
  if (definition_listener != nullptr) definition_listener(table);
}

void replan_readers_of_sources(const Definition& definition) {
  for (const Oid source : tables_read(definition)) {
    const pg::CatalogRow<FormData_pg_class> row(RELOID, source);
    if (row) PG(CacheInvalidateRelcacheByTuple(row.tuple()));
  }
}

}  // namespace pg_trickle::catalog
