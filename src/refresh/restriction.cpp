#include "pg_trickle/refresh/restriction.hpp"

#include "pg_trickle/delta/builder.hpp"

namespace pg_trickle::refresh {

pg::RowExpression on_rows(const delta::Expr& value, TupleDesc rows, const delta::ColumnList& columns,
                          Oid parameter, const std::vector<delta::Computed>& steps) {
  pg::Bindings names = rows != nullptr ? pg::columns_by_name(rows) : pg::Bindings{};
  for (int i = 0; i < std::ssize(columns); ++i) names[delta::name(columns[i])] = pg::column_of(rows, i);
  if (parameter != InvalidOid) names[delta::name(kParameter)] = pg::parameter_of(parameter);
  for (const delta::Computed& step : steps)
    names[delta::name(step.column)] = pg::parse_expression(step.value.sql, names);
  return pg::RowExpression(pg::parse_expression(value.sql, names));
}

delta::Expr Restriction::on_stage(size_t stage) const {
  return reaches(stage) ? predicate(lineage.stages.at(static_cast<int>(stage))) : delta::Expr{"false"};
}

delta::Rel Restriction::on_source(int source, delta::Rel scan) const {
  const delta::Derivation& derivation = lineage.sources.at(source);
  for (const delta::Computed& step : derivation.steps) scan = make(delta::Map{{step}}, {scan});
  return filter(scan, {predicate(derivation.keys)});
}

pg::RowExpression Restriction::on_changes(const delta::Query& query, int source, TupleDesc changes,
                                          Oid parameter) const {
  const delta::Derivation& derivation = lineage.sources.at(source);
  std::vector<delta::Computed> steps;
  for (const delta::ColumnId column : derivation.needs())
    steps.push_back({column, {fmt::format("a{}", query.columns[column].attnum)}});
  return on_rows(predicate(derivation.keys), changes, {}, parameter, steps + derivation.steps);
}

Restriction restriction_to(const delta::Plan& plan, const analyze::Condition& condition) {
  delta::ColumnList outputs;
  for (const int position : condition.positions()) outputs.push_back(plan.stages.back().columns.at(position));
  return {trace_keys(plan, outputs), [=](const delta::ColumnList& keys) { return condition.test(keys); }};
}

delta::Rel within(const delta::Rel& scan, delta::Exprs bounds) {
  std::erase_if(bounds, [&](const auto& bound) { return !std::ranges::includes(scan->columns, bound.uses); });
  return filter(scan, bounds);
}

// Its constants differ from one refresh to the next, so its plan is not worth keeping.
std::unique_ptr<Cursor> open_recompute(const Compiled& compiled, size_t stage, const Restriction& rows,
                                       int options) {
  Assert(GetUserId() == compiled.owner && rows.reaches(stage));
  const delta::Plan& plan = compiled.plan();
  const delta::Stage& table = plan.stages[stage];
  const delta::Expr test = rows.on_stage(stage);
  const auto bounded = [&](const delta::Rel& rel) {
    const auto* scan = rel->as<delta::Scan>();
    return scan != nullptr && scan->input.kind == delta::Input::Source ? within(rel, rows.bounds) : rel;
  };
  delta::Builder builder(plan, table, table.inputs);
  if (rows.has_source_rows)
    builder.add(filter(transform(table.rule.whole(plan, table), bounded), {test}), table.columns);
  const delta::Stored stored = builder.stored(table.columns);
  builder.remove(filter(make(stored), {test}), stored);
  const InContext listed({.partitions = rows.partitions});
  return std::make_unique<Cursor>([&] { return compiled.plans.once(builder.sorted(), options); },
                                  table.layout());
}

RestrictedSink::RestrictedSink(const Compiled& compiled, size_t stage, const Restriction& excluded,
                               std::unique_ptr<DeltaSink> next)
    : is_excluded_([&columns = compiled.plan().stages[stage].columns, rows = excluded.on_stage(stage),
                    test = std::optional<pg::RowExpression>()](TupleTableSlot* row) mutable {
        if (!test) test = on_rows(rows, row->tts_tupleDescriptor, columns);
        return test->holds(row);
      }),
      next_(std::move(next)) {}

void RestrictedSink::take(std::span<Netter::Version> versions) {
  const auto end = std::remove_if(versions.begin(), versions.end(),
                                  [&](const Netter::Version& version) { return is_excluded_(version.row); });
  if (end != versions.end() && on_drop) on_drop();
  if (end != versions.begin()) next_->take({versions.begin(), end});
}

// The two concern different rows, so together they are one netted delta.
std::optional<catalog::RowCounts> RestrictedSink::finish() {
  if (replacement) replacement->net(*next_);
  return next_->finish();
}

}  // namespace pg_trickle::refresh
