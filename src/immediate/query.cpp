#include "pg_trickle/immediate/query.hpp"

#include "pg_trickle/frozen/freezing.hpp"
#include "pg_trickle/immediate/fold.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/immediate/sources.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/context.hpp"
#include "pg_trickle/refresh/costs.hpp"
#include "pg_trickle/refresh/planning.hpp"
#include "pg_trickle/refresh/row_security.hpp"

extern "C" {
#include <executor/tstoreReceiver.h>
#include <tcop/pquery.h>
}

namespace pg_trickle::immediate {
namespace {

std::string column_name(const catalog::Definition& definition, int position) {
  return PG(get_attname(definition.query_view, static_cast<AttrNumber>(position + 1), false));
}

// The query's rows, but for those that are frozen or that the next refresh will freeze. Nothing if none are.
std::optional<std::string> with_frozen_rows(refresh::Compiled& compiled, frozen::Freezing* freezing) {
  if (freezing == nullptr || !freezing->has_frozen_rows()) return std::nullopt;
  freezing->survey({.method = refresh::Work::Rebuild});
  const auto overlay = fold_filtered(compiled, freezing->guessed());
  const refresh::InContext stored({.stored = {{compiled.definition.table}}});
  delta::Strings names(compiled.plan().stages.back().columns.size());
  for (int i = 0; i < std::ssize(names); ++i) names[i] = pg::quote_name(column_name(compiled.definition, i));
  return fmt::format("SELECT * FROM ({}) query({})", freezing->settle(overlay).rows_sql(),
                     delta::joined(names));
}

// The planner takes the conditions as far into the query as it would for a view.
std::string where_clause(const catalog::Definition& definition, const Conditions& conditions,
                         ConditionPrinter& printer) {
  const pg::OpenRelation table(definition.table, NoLock);
  std::string sql = " WHERE true";
  for (Node* condition : conditions.trees()) {
    std::vector<std::string> names;
    for (const AttrNumber column : columns_in(condition))
      names.push_back(column_name(definition, pg::live_position(table->rd_att, column)));
    sql += " AND " + printer.print(condition, names);
  }
  return sql;
}

// A generic plan would lock every partition.
bool may_keep_plan(const refresh::Compiled& compiled, const Conditions& conditions) {
  return conditions.empty() || !has_partitioned_source(compiled.definition.table);
}

}  // namespace

OpenQuery::OpenQuery(refresh::Compiled& compiled, const std::string& sql, const ConditionPrinter& conditions,
                     bool keep_plan) {
  ParamListInfo parameters = conditions.parameters();
  const refresh::InContext given({.parameters = parameters});
  std::string key = sql;
  for (const ParamExternData& parameter : std::span(parameters->params, parameters->numParams))
    key += fmt::format(" {}", parameter.ptype);
  SPIPlanPtr statement =
      keep_plan ? compiled.plans.saved(key, [&] { return std::string(sql); }) : compiled.plans.once(sql);
  const refresh::OwnStatement planning;
  portal_ = PG(SPI_cursor_open_with_paramlist(nullptr, statement, parameters, true));
}

OpenQuery::~OpenQuery() {
  if (!unwinding()) SPI_cursor_close(portal_);
}

Cost OpenQuery::cost() const { return linitial_node(PlannedStmt, portal_->stmts)->planTree->total_cost; }

void OpenQuery::run(Tuplestorestate* rows, TupleDesc columns) {
  DestReceiver* receiver = PG(CreateDestReceiver(DestTuplestore));
  PG(SetTuplestoreDestReceiverParams(receiver, rows, CurrentMemoryContext, false, columns,
                                     "the columns of a stream table differ from those of its query"));
  PG(PortalRunFetch(portal_, FETCH_FORWARD, FETCH_ALL, receiver));
}

Cost run_query(Relation relation, Snapshot snapshot, const Conditions& conditions, TupleDesc columns,
               Tuplestorestate* rows) {
  const Oid table = relation->rd_id;
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  const pg::UseSnapshot readers(snapshot);
  const catalog::Definition definition = definition_being_read(table);
  Cost cost = 0;
  hiding_errors(table, [&] {
    const auto compiled = refresh::compile(definition);
    refresh::RowSecurityCheck security(*compiled);
    const refresh::AsOwner owner(definition);
    const pg::SpiConnection connection;
    const auto freezing = frozen::Freezing::of(*compiled, false);
    const auto with_frozen = with_frozen_rows(*compiled, freezing.get());
    const refresh::InContext stored({.stored = {{table}}});
    ConditionPrinter printer;
    const std::string sql = with_frozen.value_or(analyze::select_from_view(definition.query_view)) +
                            where_clause(definition, conditions, printer);
    {
      // With a watermark in its text, the plan is not worth keeping.
      OpenQuery query(*compiled, sql, printer, !with_frozen && may_keep_plan(*compiled, conditions));
      query.run(rows, columns);
      cost = query.cost();
    }
    security.finish();
  });
  refresh::enforce_cache_budget();
  return cost;
}

Cost cost_of_query(refresh::Compiled& compiled, const Conditions& conditions) {
  ConditionPrinter printer;
  const std::string sql = analyze::select_from_view(compiled.definition.query_view) +
                          where_clause(compiled.definition, conditions, printer);
  return OpenQuery(compiled, sql, printer, may_keep_plan(compiled, conditions)).cost();
}

Cost cost_of_whole_query(const refresh::Compiled& compiled) {
  constexpr Cost kCostOfRow = 0.025;
  Cost cost = 0;
  for (const capture::SourceId source : compiled.analysis.sources)
    cost += kCostOfRow * refresh::estimated_rows(source);
  return cost;
}

}  // namespace pg_trickle::immediate
