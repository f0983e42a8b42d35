// The SQL functions that derive frozen rows again, or take them as they are.
#include <numeric>

#include "pg_trickle/api/frozen.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/catalog/watermark.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/freezing.hpp"
#include "pg_trickle/refresh/merger.hpp"
#include "pg_trickle/refresh/reconcile.hpp"
#include "pg_trickle/refresh/screen.hpp"

namespace pg_trickle::api {
namespace {

using delta::operator+;

// Any condition on the table's columns. It is read under the caller's settings.
class ChosenRows {
 public:
  ChosenRows(Oid table, const std::string& text)
      : columns_(pg::live_columns(pg::OpenRelation(table, NoLock).get())) {
    pg::Bindings names;
    for (int i = 0; i < columns_->natts; ++i)
      names[NameStr(TupleDescAttr(columns_, i)->attname)] = pg::column_of(columns_, i);
    tree_ = pg::parse_expression(text, names);
    if (PG(exprType(tree_)) != BOOLOID ||
        pg::contains(tree_, [](Node* node, int) { return IsA(node, SubLink); })) {
      throw pg::Error(ERRCODE_INVALID_PARAMETER_VALUE,
                      "the condition must be of type boolean, and have no subquery", "",
                      "Name columns of the stream table, as in: day >= '2024-03-01' AND day < '2024-03-08'");
    }
  }

  [[nodiscard]] delta::Expr test(const delta::ColumnList& columns) const {
    delta::ColumnSet used;
    pg::walk(tree_, [&](Node* node, int) {
      if (IsA(node, Var)) used.insert(columns.at(castNode(Var, node)->varattno - 1));
      return true;
    });
    const pg::LocalSettings settings;
    pg::print_exactly(settings);
    List* context = pg::deparse_context(delta::names(columns));
    return {fmt::format("({})", PG(deparse_expression(tree_, context, false, false))), used};
  }

  // What the source rows behind them meet.
  [[nodiscard]] delta::Exprs bounds(const analyze::Analysis& analysis, const std::vector<int>& keys) const {
    const auto [lower, upper] = analyze::thresholds_around(tree_, columns_);
    delta::Exprs found;
    for (const auto* thresholds : {&lower, &upper}) {
      for (const analyze::FrozenWhere& threshold : *thresholds) {
        if (std::ranges::count(keys, threshold.positions()[0]) == 0) continue;
        const refresh::Edges edges = refresh::edges_of(analysis, threshold);
        found =
            std::move(found) + (thresholds == &lower ? refresh::not_before(edges) : refresh::before(edges));
      }
    }
    return found;
  }

 private:
  TupleDesc columns_;
  Node* tree_;
};

// Without a key, the rows that agree in the columns of frozen_where are replaced together. Where fewer are
// "derived" than stored, some have lost their source rows, and all must stay.
std::unique_ptr<pg::RowStore> without_shrunk_sets(refresh::Past& past) {
  const delta::ColumnList& columns = past.plan().stages.back().columns;
  const delta::ColumnList keys = delta::comparable(past.plan(), past.identity());
  const delta::Rel derived = make(delta::Named{"derived", columns});
  const auto shrunk = [&](delta::Builder& builder) {
    delta::Rel stored = having(builder, make(builder.stored(columns)), keys, derived, keys);
    delta::Rel fresh = derived;
    const delta::ColumnList taken{builder.compute(stored, {"-1"})};
    const delta::ColumnList given{builder.compute(fresh, {"1"})};
    const delta::Rel both = make(delta::Union{keys + given, {keys + taken, keys + given}}, {stored, fresh});
    const delta::ColumnId fewer = builder.fresh();
    return filter(make(delta::Aggregate{keys, {{fewer, delta::sql("sum({}) < 0", given[0])}}}, {both}),
                  {delta::reference(fewer)});
  };
  const auto changed = [&](delta::Builder& builder) {
    std::vector<int> all(columns.size());
    std::iota(all.begin(), all.end(), 0);
    const delta::ColumnList values = delta::comparable(past.plan(), all);
    return lacking(builder, having(builder, derived, keys, shrunk(builder), keys), values,
                   make(builder.stored(columns)), values);
  };
  auto rows = past.new_rows();
  past.add(changed, *rows);
  if (rows->size() > 0) {
    throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                    "cannot tell which frozen rows to replace, since the stream table has no key",
                    "Among rows that agree in the columns of frozen_where, some have changed and others have "
                    "lost their source rows.",
                    "Leave those rows out of the condition, and correct them with UPDATE.");
  }
  past.add([&](delta::Builder& builder) { return lacking(builder, derived, keys, shrunk(builder), keys); },
           *rows);
  return rows;
}

// Returns how many rows changed. As the owner, on the snapshot of a refresh.
int64 derive_again(refresh::Compiled& compiled, const ChosenRows& chosen, TimestampTz watermark) {
  const pg::SpiConnection connection;
  const refresh::InContext listed({.partitions = compiled.dependencies->partitions});
  refresh::Past past(compiled, refresh::frozen_where(compiled.definition));
  const size_t last = past.plan().stages.size() - 1;
  const auto rows = past.new_rows();
  const auto derived = [&](delta::Builder& builder) {
    const delta::ColumnList& columns = builder.stage.columns;
    const delta::Expr frozen = past.keys().frozen(watermark, *past.keys().in_stage(last));
    const delta::ColumnList keys = delta::comparable(past.plan(), past.identity());
    const delta::Expr test = chosen.test(columns);
    if (!past.has_key() && !std::ranges::includes(delta::set_of(*past.keys().in_stage(last)), test.uses)) {
      throw pg::Error(
          ERRCODE_INVALID_PARAMETER_VALUE,
          "the condition may name only the columns of frozen_where, since the stream table has no key",
          "Nothing would tell which stored row a derived one replaces.",
          "Choose the rows by the columns of frozen_where, or correct them with UPDATE.");
    }
    // A row is chosen by its stored values as well.
    const bool by_values = past.has_key() && !std::ranges::includes(delta::set_of(keys), test.uses);
    std::vector<int> fixed = past.keys().condition().positions();
    const std::vector<int> identity = past.identity();
    std::erase_if(fixed, [&](int position) {
      return std::ranges::count(identity, position) == 0 && !past.is_row_wise();
    });
    delta::Rel all =
        filter(past.derive(builder, last, chosen.bounds(past.analysis(), fixed), DT_NOEND), {frozen});
    if (!by_values) return filter(all, {test});
    all = make(builder.with("derived", all, columns));
    const delta::Rel stored = filter(make(builder.stored(columns)), {frozen, test});
    return make(delta::Union{columns, {columns, columns}},
                {filter(all, {test}),
                 having(builder, filter(all, {delta::sql("{} IS NOT TRUE", test)}), keys, stored, keys)});
  };
  past.add(derived, *rows);
  rows->publish("derived");
  const auto complete = past.has_key() ? nullptr : without_shrunk_sets(past);
  if (complete) complete->publish("complete");

  const delta::Plan& plan = compiled.plan();
  const delta::Stage& table = plan.stages.back();
  const refresh::FrozenKeys own(compiled.analysis, past.keys().condition());
  const delta::ColumnList keys = delta::comparable(plan, past.identity());
  delta::Builder builder(plan, table, table.inputs);
  delta::Rel fresh = make(delta::Named{"derived", table.columns});
  const delta::Stored stored = builder.stored(table.columns);
  delta::Exprs replaced{own.frozen(watermark, *own.in_stage(plan.stages.size() - 1))};
  if (!past.has_key()) {
    replaced.push_back(chosen.test(table.columns));
    fresh = make(delta::Named{"complete", table.columns});
  }
  builder.add(fresh, table.columns);
  builder.remove(having(builder, filter(make(stored), replaced), keys, fresh, keys), stored);
  refresh::Merger merger(compiled, plan.stages.size() - 1);
  refresh::feed(compiled, plan.stages.size() - 1, builder.sorted(), merger);
  const catalog::RowCounts counts = merger.finish().value_or(catalog::RowCounts{});
  // A changed row can be one that goes and one that comes.
  return counts.updated + std::max(counts.inserted, counts.deleted);
}

// Whether the condition has taken in every row that was in doubt.
bool ends_doubt(const catalog::Definition& definition, const ChosenRows& chosen) {
  const std::string doubted = doubted_rows(definition);
  if (doubted.empty()) return false;
  delta::ColumnList columns(columns_of(definition.table).size());
  std::iota(columns.begin(), columns.end(), 0);
  return pg::select_latest(
             fmt::format("SELECT FROM (SELECT * FROM {} WHERE {}) doubted({}) WHERE {} IS NOT TRUE LIMIT 1",
                         pg::relation_name(definition.table), doubted, delta::joined(delta::names(columns)),
                         chosen.test(columns).sql))
      .empty();
}

catalog::Definition frozen_table_argument(FunctionCallInfo fcinfo) {
  require_writable_server();
  const Oid table = named_stream_table(fcinfo).table;
  require_owner(table);
  lock_against_refreshes(table);
  catalog::Definition definition = stream_table(table);
  if (!definition.frozen_where.empty()) return definition;
  throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                  fmt::format("stream table {} has no frozen_where", pg::relation_name(table)), "",
                  "A refresh keeps all of its rows equal to its query.");
}

}  // namespace

PG_TRICKLE_FUNCTION(recompute_frozen) {
  const Oid table = frozen_table_argument(fcinfo).table;
  const ChosenRows chosen(table, required_text(fcinfo, 1, "condition"));
  int64 changed = 0;
  bool settled = false;
  const auto recompute = [&] {
    const catalog::Definition definition = stream_table(table);
    const auto compiled = refresh::compile(definition);
    if (!refresh::locate_stages(*compiled))
      throw pg::Error(ERRCODE_LOCK_NOT_AVAILABLE, "a stage of the stream table is locked", "", "Try again.");
    changed = derive_again(*compiled, chosen, catalog::find_watermark(definition).value_or(0));
    settled = ends_doubt(definition, chosen);
  };
  refresh::refresh(table, {.on_snapshot = recompute});
  catalog::copy_watermark_to_definition(table);
  if (settled) catalog::forget_doubt(table);
  return Int64GetDatum(changed);
}

PG_TRICKLE_FUNCTION(accept_frozen) {
  catalog::forget_doubt(frozen_table_argument(fcinfo).table);
  return 0;
}

}  // namespace pg_trickle::api
