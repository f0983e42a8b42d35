// Answers a read by running the table's query, as its owner.
#include "pg_trickle/frozen/freezing.hpp"
#include "pg_trickle/immediate/answer.hpp"
#include "pg_trickle/immediate/fold.hpp"
#include "pg_trickle/immediate/readers.hpp"
#include "pg_trickle/immediate/sources.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/context.hpp"
#include "pg_trickle/refresh/planning.hpp"
#include "pg_trickle/refresh/row_security.hpp"

extern "C" {
#include <executor/tstoreReceiver.h>
#include <tcop/pquery.h>
}

namespace pg_trickle::immediate {
namespace {

std::string column_name(const catalog::Definition& definition, int position) {
  return pg::quote_name(PG(get_attname(definition.query_view, static_cast<AttrNumber>(position + 1), false)));
}

// The query's rows, but for those that are frozen or that the next refresh will freeze. Nothing if none are.
std::optional<std::string> with_frozen_rows(refresh::Compiled& compiled, frozen::Freezing* freezing) {
  if (freezing == nullptr || !freezing->has_frozen_rows()) return std::nullopt;
  freezing->survey({.method = refresh::Work::Rebuild});
  const auto overlay = fold_filtered(compiled, freezing->guessed());
  const refresh::InContext stored({.stored = {{compiled.definition.table}}});
  delta::Strings names(compiled.plan().stages.back().columns.size());
  for (int i = 0; i < std::ssize(names); ++i) names[i] = column_name(compiled.definition, i);
  return fmt::format("SELECT * FROM ({}) query({})", freezing->settle(overlay).rows_sql(),
                     delta::joined(names));
}

// The values travel as the one row of a named relation, so that the plan can be kept. The planner takes the
// conditions as far into the query as it would for a view.
std::string narrowing(const catalog::Definition& definition, const std::vector<Sought>& sought,
                      std::optional<pg::RowStore>& values) {
  if (sought.empty()) return "";
  TupleDesc columns = PG(CreateTemplateTupleDesc(static_cast<int>(sought.size())));
  std::vector<std::string> conditions;
  for (const Sought& key : sought) {
    const pg::CatalogRow<FormData_pg_operator> op(OPEROID, key.op);
    const auto number = static_cast<AttrNumber>(conditions.size() + 1);
    PG(TupleDescInitEntry(columns, number, psprintf("s%d", number), op->oprright, -1, 0));
    conditions.push_back(fmt::format("query.{}::{} {} (SELECT s{}::{} FROM sought)",
                                     column_name(definition, key.position), pg::type_name(op->oprleft, -1),
                                     pg::operator_name(key.op), number, pg::type_name(op->oprright, -1)));
  }
  TupleTableSlot* row = PG(MakeSingleTupleTableSlot(columns, &TTSOpsVirtual));
  for (size_t i = 0; i < sought.size(); ++i) {
    row->tts_values[i] = sought[i].value;
    row->tts_isnull[i] = false;
  }
  values.emplace(columns).add(row, {});
  values->publish("sought");
  return fmt::format(" AND {}", fmt::join(conditions, " AND "));
}

// The planner locks every partition that it cannot rule out by a constant.
std::string as_constants(const catalog::Definition& definition, Relation table, const List* conditions) {
  if (conditions == NIL) return "";
  ColumnMap outputs;
  for (AttrNumber column = 1; column <= table->rd_rel->relnatts; ++column)
    outputs[column] = static_cast<AttrNumber>(pg::live_position(table->rd_att, column) + 1);
  const pg::LocalSettings settings;
  pg::print_exactly(settings);
  List* names = PG(deparse_context_for("query", definition.query_view));
  std::string sql;
  for (Node* condition : pg::items(conditions)) {
    Node* on_view = with_columns(condition, outputs);
    sql += fmt::format(" AND {}", PG(deparse_expression(on_view, names, true, true)));
  }
  return sql;
}

}  // namespace

void run_query(Relation relation, Snapshot snapshot, const std::vector<Sought>& sought, const List* pruning,
               TupleDesc columns, Tuplestorestate* rows) {
  const Oid table = relation->rd_id;
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  const pg::UseSnapshot readers(snapshot);
  const catalog::Definition definition = definition_being_read(table);
  DestReceiver* receiver = PG(CreateDestReceiver(DestTuplestore));
  PG(SetTuplestoreDestReceiverParams(receiver, rows, arena.get(), false, columns,
                                     "the columns of a stream table differ from those of its query"));
  hiding_errors(table, [&] {
    const auto compiled = refresh::compile(definition);
    refresh::RowSecurityCheck security(*compiled);
    const refresh::AsOwner owner(definition);
    const pg::SpiConnection connection;
    std::optional<pg::RowStore> values;
    const auto freezing = frozen::Freezing::of(*compiled, false);
    const auto with_frozen = with_frozen_rows(*compiled, freezing.get());
    const refresh::InContext stored({.stored = {{table}}});
    const std::string sql = with_frozen.value_or(analyze::select_from_view(definition.query_view)) +
                            " WHERE true" + narrowing(definition, sought, values) +
                            as_constants(definition, relation, pruning);
    // With a watermark or a constant in its text, the plan is not worth keeping.
    SPIPlanPtr statement = with_frozen || pruning != NIL
                               ? compiled->plans.once(sql)
                               : compiled->plans.saved(sql, [&] { return std::string(sql); });
    Portal portal = nullptr;
    {
      const refresh::OwnStatement planning;
      portal = PG(SPI_cursor_open(nullptr, statement, nullptr, nullptr, true));
    }
    PG(PortalRunFetch(portal, FETCH_FORWARD, FETCH_ALL, receiver));
    PG(SPI_cursor_close(portal));
    security.finish();
  });
  refresh::enforce_cache_budget();
}

}  // namespace pg_trickle::immediate
