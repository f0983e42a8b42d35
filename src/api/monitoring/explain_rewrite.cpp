#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/matching/explain.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::api {

PG_TRICKLE_FUNCTION(explain_rewrite) {
  catalog::require_usable_store();
  const std::string text = required_text(fcinfo, 0, "query");
  Query* query = parse_with_parameters(text);
  Query* expanded = llast_node(Query, PG(QueryRewrite(query)));
  std::map<std::string, matching::Obstacle> by_name;
  for (const auto& [table, obstacle] : matching::outcomes(expanded, text))
    by_name[pg::relation_name(table)] = obstacle;
  const pg::ResultSet rows(fcinfo);
  for (const auto& [name, obstacle] : by_name)
    rows.add({pg::text_datum(name), BoolGetDatum(!obstacle), pg::text_or_null(obstacle.words())});
  return 0;
}

}  // namespace pg_trickle::api
