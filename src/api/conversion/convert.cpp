// The SQL functions that make a stream table of a view or a materialized view.
#include "pg_trickle/api/conversion/checks.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/pg/internals.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::api {
namespace {

void check_convertible(const RangeVar* /*name*/, Oid relid, Oid /*previous*/, void* kind) {
  pg::entry([&] {
    const char found = PG(get_rel_relkind(relid));
    if (found == '\0') return;
    if (found != *static_cast<char*>(kind)) {
      throw pg::Error(ERRCODE_WRONG_OBJECT_TYPE,
                      fmt::format("{} is not a {}", pg::relation_name(relid),
                                  *static_cast<char*>(kind) == RELKIND_VIEW ? "view" : "materialized view"),
                      catalog::find_definition(relid) ? "It is a stream table already." : "",
                      found == RELKIND_VIEW      ? "Use pgtrickle.convert_view()."
                      : found == RELKIND_MATVIEW ? "Use pgtrickle.convert_materialized_view()."
                                                 : "");
    }
    require_owner(relid);
    check_schema(PG(get_rel_namespace(relid)));
    if (relid < FirstNormalObjectId || PG(getExtensionOfObject(RelationRelationId, relid)) != InvalidOid) {
      throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED,
                      fmt::format("cannot convert {} because it belongs to the server or an extension",
                                  pg::relation_name(relid)),
                      "", "Create a stream table that selects from it.");
    }
  });
}

Oid lock_view(FunctionCallInfo fcinfo, char kind) {
  require_writable_server();
  const RangeVar* name = pg::parse_name(required_text(fcinfo, 0, "name"));
  const Oid view = PG(RangeVarGetRelidExtended(name, AccessExclusiveLock, 0, check_convertible, &kind));
  // Converting creates a table, which takes the right to create one there.
  PG(LookupCreationNamespace(get_namespace_name(get_rel_namespace(view))));
  return view;
}

// The table is filled as it is converted, which takes rows in the materialized views that it reads.
void populate_sources(Query* query) {
  PG(check_stack_depth());
  for (const Oid source : pg::relations_in(pg::node(query))) {
    const bool is_empty = !pg::has_flag(source, &FormData_pg_class::relispopulated);
    if (is_empty || PG(get_rel_relkind(source)) == RELKIND_VIEW) populate_sources(stored_query(source));
    if (is_empty && owns(source)) pg::execute("REFRESH MATERIALIZED VIEW " + pg::relation_name(source));
  }
}

void convert(Oid view, catalog::Definition& definition) {
  require_unpublished(view);
  citus::check_conversion(view);
  const std::string name = pg::relation_name(view);
  Query* query = stored_query(view);
  if (const std::string lost = analyze::lost_in_print(query); !lost.empty()) {
    throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                    fmt::format("cannot convert {} because of {}", name, lost), "",
                    "Convert it under the search_path that it was created with, or create a stream table "
                    "from its query.");
  }
  check_query(query);
  populate_sources(query);
  // A table has no such options, and hides what its query leaves out without them.
  if (PG(get_rel_relkind(view)) == RELKIND_VIEW)
    pg::execute_internal(GetUserId(),
                         fmt::format("ALTER VIEW {} RESET (security_barrier, security_invoker)", name));
  pg::turn_into_table(view);
  definition.table = view;
  define(definition,
         citus::through_partials(PG(get_rel_namespace(view)), PG(get_rel_name(view)), query, definition));
  citus::settle_partials(view);
  activate(definition, true, /*converting=*/true);
}

}  // namespace

PG_TRICKLE_FUNCTION(convert_materialized_view) {
  catalog::Definition definition;
  parse_schedule(pg::text_argument(fcinfo, 1).value_or("calculated"), definition);
  convert(lock_view(fcinfo, RELKIND_MATVIEW), definition);
  return 0;
}

PG_TRICKLE_FUNCTION(convert_view) {
  catalog::Definition definition;
  parse_mode(pg::text_argument(fcinfo, 1).value_or("IMMEDIATE"), definition);
  parse_schedule(pg::text_argument(fcinfo, 2).value_or("calculated"), definition);
  const Oid view = lock_view(fcinfo, RELKIND_VIEW);
  require_table_can_replace(view);
  convert(view, definition);
  return 0;
}

}  // namespace pg_trickle::api
