#include "pg_trickle/delta/builder.hpp"

#include <algorithm>

#include "pg_trickle/delta/join_order.hpp"
#include "pg_trickle/delta/printer.hpp"

namespace pg_trickle::delta {

Builder::Builder(const Plan& plan, const Stage& stage, const Changed& changed)
    : plan(plan),
      stage(stage),
      changed(changed),
      next_column_(static_cast<ColumnId>(plan.query.columns.size())) {}

ColumnList Builder::fresh(size_t count) {
  ColumnList columns(count);
  for (ColumnId& column : columns) column = fresh();
  return columns;
}

ColumnId Builder::compute(Rel& rows, Expr value) {
  const ColumnId column = fresh();
  rows = make(Map{{{column, std::move(value)}}}, {rows});
  return column;
}

bool Builder::can_net(const ColumnList& columns) const {
  return !columns.empty() && std::ranges::all_of(columns, [&](ColumnId column) {
    const Type* type = column < std::ssize(plan.query.columns) ? &plan.query.type(column) : nullptr;
    return type != nullptr && type->exact && type->storable && !type->equals.empty();
  });
}

Rel Builder::netted(const Rel& rows, const ColumnList& columns, ColumnId weight) {
  const ColumnId net = fresh();
  const Rel sums = make(Aggregate{columns, {{net, sql("sum({})::integer", weight)}}}, {rows});
  return rename(filter(sums, {sql("{} <> 0", net)}), columns + ColumnList{net}, columns + ColumnList{weight});
}

Rel Builder::without_repeats(const Rel& rows, const ColumnList& columns) const {
  return can_net(columns) ? make(Aggregate{columns, {}}, {rows}) : rows;
}

Expr Builder::scalar(const Rel& rows, const Expr& item) const {
  return {"(" + print(rows, {item.sql}, 2) + ")", rows->free | (item.uses - rows->columns)};
}

Named Builder::with(const std::string& prefix, const Rel& rows, const ColumnList& columns) {
  const std::string name = prefix + std::to_string(with_.size() + 1);
  with_.push_back(fmt::format("{} AS MATERIALIZED (\n  {})", name, print(rows, names(columns), 1)));
  return {name, columns};
}

Stored Builder::stored(const ColumnList& columns) {
  return {static_cast<int>(&stage - plan.stages.data()), columns, fresh()};
}

ColumnList Builder::in_stored(const Stored& rows, const ColumnList& columns) const {
  ColumnList found;
  for (const ColumnId column : columns) found.push_back(rows.columns.at(stage.position(column)));
  return found;
}

void Builder::add(const Rel& rows, const ColumnList& values, const Expr& weight) {
  selects_.push_back(print(rows, names(values) + Strings{weight.sql, "NULL::tid"}, 1));
}

void Builder::remove(const Rel& rows, const Stored& stored) {
  selects_.push_back(print(rows, names(stored.columns) + Strings{"-1", name(stored.ctid)}, 1));
}

Strings Builder::identity() const { return locate(stage.identity.kind, names(stage.identity.columns)); }

std::string Builder::unsorted() const {
  return fmt::format("{}SELECT *, {} FROM (\n  {}\n) changes({})", with_clause(), joined(identity()),
                     joined(selects_, "\n  UNION ALL\n  "),
                     joined(names(stage.columns) + Strings{"weight", "stored"}));
}

std::string Builder::sorted() const {
  Strings order = identity();
  for (size_t i = 0; i < order.size(); ++i) order[i] = std::to_string(stage.layout().identity() + i + 1);
  return fmt::format("{}\nORDER BY {}, weight DESC", unsorted(), joined(order));
}

Rel semi_join(const Rel& left, const Rel& right, const Exprs& conditions) {
  return make(Lookup{Lookup::Semi}, {left, filter(right, conditions)});
}

Rel anti_join(const Rel& left, const Rel& right, const Exprs& conditions) {
  return make(Lookup{Lookup::Anti}, {left, filter(right, conditions)});
}

Rel fence(const Rel& rows) { return make(Order{.sort = {}, .limit = {"OFFSET 0"}}, {rows}); }

std::string Builder::print(const Rel& rows, const Strings& items, int indent) const {
  return select(plan, is_wide(stage.body) ? in_driving_order(rows) : rows, items, indent);
}

std::string Builder::with_clause() const {
  return with_.empty() ? "" : "WITH " + joined(with_, ",\n") + "\n";
}

std::string Builder::query(const Rel& rows, const Exprs& items) const {
  return with_clause() + print(rows, {joined(items, ", ").sql}, 0);
}

Rel Builder::stored_group(const Stored& rows, const ColumnList& sought) const {
  const ColumnList& keys = group_keys(*stage.body);
  return keys.empty() ? make(rows)
                      : filter(make(rows), {same_group(plan.query, keys, in_stored(rows, keys), sought)});
}

Rel first_rows(const Rel& rows, const SortKeys& order, const Expr& count) {
  return make(Order{.sort = order, .limit = sql("LIMIT {}", count)}, {rows});
}

}  // namespace pg_trickle::delta
