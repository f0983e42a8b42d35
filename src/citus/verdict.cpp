#include "verdict.hpp"

#include "cluster.hpp"
#include "description.hpp"
#include "partials.hpp"
#include "pg_trickle/analyze/analyze.hpp"
#include "pg_trickle/api/ddl/columns.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/delta/locality.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"

namespace pg_trickle::citus {
namespace {

using fmt::format;

analyze::Analysis analysis_of(Query* query) {
  std::vector<std::string> names;
  for (const api::OutputColumn& column : api::columns_of(query)) names.push_back(column.name);
  Query* expanded = pg::copy(query);
  PG(AcquireRewriteLocks(expanded, true, false));
  return analyze::analyze(linitial_node(Query, PG(QueryRewrite(expanded))), pg::query_sql(query), names, "");
}

// A function that is not immutable may read any table, on any node.
Oid unstable_function_in(Node* node) {
  Oid found = InvalidOid;
  const auto check = [](Oid function, void* result) {
    if (function >= FirstNormalObjectId && func_volatile(function) != PROVOLATILE_IMMUTABLE)
      *static_cast<Oid*>(result) = function;
    return false;
  };
  PG(check_functions_in_node(node, check, &found));
  return found;
}

// What would mean something else if shards stood in the place of the tables that the query names.
std::string obstacle_in_text(Query* query) {
  for (const Oid relation : pg::relations_in(pg::node(query))) {
    if (PG(get_rel_relkind(relation)) == RELKIND_VIEW)
      return "it reads the view " + pg::relation_name(relation);
  }
  std::string obstacle;
  pg::walk(pg::node(query), [&](Node* node, int) {
    const Var* column = IsA(node, Var) ? castNode(Var, node) : nullptr;
    if (column != nullptr && column->varattno <= 0 && column->vartype != RECORDOID)
      obstacle = "it uses a table's whole row or a system column";
    if (const Oid function = unstable_function_in(node))
      obstacle = format("it calls {}, which is not IMMUTABLE", PG(format_procedure(function)));
    return true;
  });
  return obstacle;
}

struct Sources {
  std::map<int, int> divided_by{};
  Oid anchor = InvalidOid;
  bool concern_citus = false;
  std::string obstacle{};
};

Sources sources_of(const analyze::Analysis& analysis, Query* query) {
  Sources sources;
  int colocation = 0;
  const std::vector<Oid> named = pg::relations_in(pg::node(query));
  for (int number = 0; number < std::ssize(analysis.sources); ++number) {
    const Oid table = analysis.sources[number].relid;
    const std::string name = pg::relation_name(table);
    const auto distribution = distribution_of(table);
    sources.concern_citus = sources.concern_citus || distribution;
    if (!distribution || distribution->kind == Distribution::Other) {
      sources.obstacle =
          name + " is neither a reference table nor distributed by hash with one copy of each shard";
    } else if (std::ranges::count(named, table) == 0) {
      sources.obstacle = format("it reads {} through a function", name);
    } else if (distribution->kind == Distribution::Hash) {
      if (sources.anchor == InvalidOid)
        std::tie(sources.anchor, colocation) = std::pair(table, distribution->colocation);
      if (distribution->colocation != colocation)
        sources.obstacle = format("{} and {} are not co-located", pg::relation_name(sources.anchor), name);
      sources.divided_by[number] = distribution->column;
    }
  }
  return sources;
}

delta::Locality locality_of(const analyze::Analysis& analysis, const Sources& sources) {
  return delta::locality(analysis.plan.query, analysis.plan.as_written, sources.divided_by);
}

// On a shard, where the sources are plain tables.
bool would_have_deltas(const analyze::Analysis& analysis) {
  delta::Query query = analysis.plan.query;
  query.root = analysis.plan.as_written;
  for (delta::Source& source : query.sources) source.uncaptured = {};
  return std::ranges::none_of(delta::plan(query, analysis.plan.stages.back().column_names).stages,
                              &delta::Stage::is_recomputed);
}

// Null unless each shard can keep its share of the query's aggregates.
Query* partial_query(Query* query, Oid anchor, std::string& obstacle) {
  const Partials partials(query);
  if (!partials.obstacle().empty()) obstacle = partials.obstacle();
  if (!partials.exist()) return nullptr;
  Query* rows = partials.rows_query();
  const analyze::Analysis analysis = analysis_of(rows);
  const delta::Locality locality = locality_of(analysis, sources_of(analysis, rows));
  if (!locality.obstacle.empty()) {
    obstacle = locality.obstacle;
    return nullptr;
  }
  const AttrNumber column = distribution_of(anchor).value_or(Distribution{}).column;
  if (!can_find_value_in_shard(PG(get_atttype(anchor, column)))) return nullptr;
  Query* partial = partials.partial_query(anchor, column);
  return would_have_deltas(analysis_of(partial)) ? partial : nullptr;
}

}  // namespace

std::string printed_for_nodes(Query* query) {
  const pg::LocalSettings settings;
  settings.set("standard_conforming_strings", "on").set("quote_all_identifiers", "off");
  return pg::query_sql(query);
}

Verdict judge(Query* query, const catalog::Definition& wanted) {
  if (!is_installed()) return {Verdict::Unconcerned};
  // The nodes read the query under this search path, so the analysis must see what that would lose.
  const pg::RunAs caller(GetUserId());
  if (std::ranges::any_of(pg::relations_in(pg::node(query)), is_partial)) return {Verdict::Unconcerned};
  const analyze::Analysis analysis = analysis_of(query);
  const Sources sources = sources_of(analysis, query);
  if (!sources.concern_citus) return {Verdict::Unconcerned};
  std::string obstacle = obstacle_in_text(query);
  if (obstacle.empty()) obstacle = sources.obstacle;
  if (!wanted.frozen_where.empty())
    obstacle = "it has frozen rows, which would not follow a shard that moves";
  if (!is_coordinator()) obstacle = "this node is not the coordinator";
  if (!obstacle.empty()) return {Verdict::Recomputed, obstacle};
  const delta::Locality locality = locality_of(analysis, sources);
  if (locality.key)
    return {Verdict::Distributed, "", sources.anchor, api::columns_of(query)[*locality.key].plain_name,
            query};
  obstacle = locality.obstacle.empty() ? "its select list lacks the distribution column" : locality.obstacle;
  const bool may_be_partial = sources.anchor != InvalidOid && wanted.mode != catalog::Mode::Full;
  if (Query* partial = may_be_partial ? partial_query(query, sources.anchor, obstacle) : nullptr)
    return {Verdict::Partial, obstacle, sources.anchor, kShardKey, partial};
  return {Verdict::Recomputed, obstacle};
}

std::string explain_distribution(const catalog::Definition& definition) {
  if (!is_installed()) return "";
  if (combines_partials(definition))
    return "combines the partial aggregates in " + pg::relation_name(catalog::tables_read(definition)[0]);
  const pg::RunAs owner(pg::relation_owner(definition.table));
  const Verdict verdict = judge(api::stored_query(definition.query_view), definition);
  if (verdict.kind == Verdict::Unconcerned) return "";
  return "recomputed on one node, because " +
         (verdict.kind == Verdict::Recomputed
              ? verdict.obstacle
              : "it was defined before its sources were distributed; create it again");
}

std::string explain_shards(Query* query) {
  const Verdict verdict = judge(query, {});
  if (verdict.query == nullptr) return "";
  const std::string anchor = pg::relation_name(verdict.anchor);
  return verdict.kind == Verdict::Partial
             ? format("partial aggregates beside {}, combined on the coordinator", anchor)
             : format("distributed by {}, beside {}", pg::quote_name(verdict.column), anchor);
}

}  // namespace pg_trickle::citus
