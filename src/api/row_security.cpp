#include "pg_trickle/api/row_security.hpp"

#include "pg_trickle/api/body_words.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/compiled.hpp"
#include "pg_trickle/state/state.hpp"

namespace pg_trickle::api {
namespace {

bool has_row_security(Oid table) {
  const pg::CatalogRow<FormData_pg_class> row(RELOID, table);
  return row && row->relrowsecurity;
}

// With the relations that the bodies of its functions name.
std::set<Oid> sources_of(const analyze::Dependencies& query) {
  std::set<Oid> sources = query.tables;
  for (const auto& entry : query.versions) {
    if (entry.first.kind != analyze::Dependency::Function) continue;
    const pg::CatalogRow<FormData_pg_proc> function(PROCOID, entry.first.object);
    if (!function) continue;
    bool null = false;
    sources.merge(relations_named_in(
        pg::text_of(PG(SysCacheGetAttr(PROCOID, function.tuple(), Anum_pg_proc_prosrc, &null)))));
  }
  return sources;
}

// The captured ones include those that a SQL function reads.
std::set<Oid> sources_of(const catalog::Definition& definition) {
  std::set<Oid> sources = sources_of(*analyze::dependencies_of(definition.query_view));
  for (const auto& need : state::find_state(definition.table).value_or(state::State{}).needs)
    sources.insert(need.first.relid);
  return sources;
}

std::set<Oid> sources_under(Oid relid) {
  const char kind = PG(get_rel_relkind(relid));
  if (kind == RELKIND_VIEW || kind == RELKIND_MATVIEW) return sources_of(*analyze::dependencies_of(relid));
  const auto definition = catalog::find_definition(relid);
  return definition ? sources_of(*definition) : std::set<Oid>{};
}

Oid find_protected(const std::set<Oid>& sources, std::set<Oid>& seen) {
  PG(check_stack_depth());
  for (const Oid source : sources) {
    if (!seen.insert(source).second) continue;
    // A partition's rows are read through its parent, which has the policies.
    for (const Oid table : pg::with_ancestors(source)) {
      if (has_row_security(table)) return table;
    }
    if (const Oid found = find_protected(sources_under(source), seen)) return found;
  }
  return InvalidOid;
}

Oid exposed_among(Oid table, const std::set<Oid>& sources) {
  std::set<Oid> seen;
  return has_row_security(table) ? InvalidOid : find_protected(sources, seen);
}

}  // namespace

Oid exposed_source(const catalog::Definition& definition) {
  return exposed_among(definition.table, sources_of(definition));
}

void protect_rows(const catalog::Definition& definition) {
  const auto compiled = refresh::compile(definition);
  std::set<Oid> sources = sources_of(*compiled->dependencies);
  sources.merge(sources_of(compiled->analysis.implicit));
  const Oid source = exposed_among(definition.table, sources);
  if (source == InvalidOid) return;
  const std::string name = pg::relation_name(definition.table);
  pg::execute_unseen(compiled->owner, fmt::format("ALTER TABLE {} ENABLE ROW LEVEL SECURITY", name));
  pg::notice(
      fmt::format("row security is enabled on {}, so other roles see none of its rows until it has a policy",
                  name),
      fmt::format("Its rows come from {}, whose policies do not apply to its readers.",
                  pg::relation_name(source)),
      fmt::format("Say who may see which rows with CREATE POLICY ... ON {} USING (...).", name));
}

}  // namespace pg_trickle::api
