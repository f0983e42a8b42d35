#include "pg_trickle/frozen/table.hpp"

namespace pg_trickle::frozen {
namespace {

TupleDesc columns_of_stage(const Keys& keys, size_t stage) {
  const pg::OpenRelation relation(
      stage == keys.last ? keys.compiled.definition.table : keys.compiled.storage.tables.at(stage),
      AccessShareLock);
  return pg::live_columns(relation.get());
}

}  // namespace

// Each of the two ways in which a row index can be on the key has its condition.
delta::Exprs Table::same(const ColumnList& key, const ColumnList& a, const ColumnList& b) const {
  if (key.empty()) return {};
  const delta::Query& query = keys.plan.query;
  delta::Exprs tests{same_group(query, key, a, b)};
  const delta::Locator& index = keys.plan.stages.back().row_index;
  if (index.columns != key) return tests;
  if (index.kind == delta::Locator::Columns) tests.push_back(indexable_match(query.type(key[0]), a[0], b[0]));
  if (index.kind == delta::Locator::RowHash &&
      std::ranges::all_of(key, [&](delta::ColumnId column) { return query.type(column).exact; }))
    tests.push_back(delta::sql("{} = {}", hash_of(index.kind, a), hash_of(index.kind, b)));
  return tests;
}

Rel Table::having(const Rel& rows, const ColumnList& key, const Rel& others) {
  const ColumnList found = builder().fresh(key.size());
  return semi_join(rows, rename(others, key, found), same(key, key, found));
}

Rel Table::lacking(const Rel& rows, const ColumnList& key, const Rel& others, const ColumnList* theirs) {
  const ColumnList found = builder().fresh(key.size());
  return anti_join(rows, rename(others, theirs != nullptr ? *theirs : key, found), same(key, found, key));
}

Rel Table::balance(const ColumnList& key, Rel given, Rel taken, const delta::Expr& count,
                   const std::string& test) {
  const ColumnList minus{builder().compute(taken, delta::sql("-{}", count))};
  const ColumnList plus{builder().compute(given, count)};
  const Rel both = make(delta::Union{key + plus, {key + minus, key + plus}}, {taken, given});
  const delta::ColumnId passes = builder().fresh();
  return filter(make(delta::Aggregate{key, {{passes, delta::sql(test, plus[0])}}}, {both}),
                {delta::reference(passes)});
}

std::string Table::query(const Rel& rows, const ColumnList& items) {
  std::string sql = builder().query(rows, delta::references(items));
  begin_statement();
  return sql;
}

void Table::run(const std::string& sql, const std::function<void(TupleTableSlot*)>& visit) const {
  Assert(GetUserId() == keys.compiled.owner && ActiveSnapshotSet());
  refresh::Cursor([&] { return keys.compiled.plans.once(sql); }, {}, {.all_at_once = true})
      .for_each_batch([&](pg::RowStore& rows) { rows.drain(visit); });
}

bool Table::any(const Rel& rows) {
  bool found = false;
  run(fmt::format("SELECT WHERE EXISTS ({})", query(rows, {})), [&](TupleTableSlot*) { found = true; });
  return found;
}

void Table::apply(refresh::DeltaSink& sink) {
  const std::string sql = builder().sorted();
  begin_statement();
  refresh::Cursor([&] { return keys.compiled.plans.once(sql); }, keys.plan.stages.back().layout()).net(sink);
}

Rows::Rows(Table& table, const char* name, const Extra& extra, std::optional<size_t> stage)
    : RowStore(pg::numbered_columns(columns_of_stage(table.keys, stage.value_or(table.keys.last)), extra)),
      table_(table),
      named_{name, table.keys.plan.stages[stage.value_or(table.keys.last)].columns} {}

void Rows::insert(const Rel& rows) {
  table_.run(table_.query(rows, named_.columns), [&](TupleTableSlot* row) { add(row, {}); });
}

Rel Rows::read(const ColumnList& extra) {
  publish(named_.name);
  return renamed(named_, named_.columns + extra);
}

}  // namespace pg_trickle::frozen
