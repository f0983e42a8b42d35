#include "pg_trickle/delta/part_sql.hpp"

#include <algorithm>

#include "pg_trickle/delta/builder.hpp"
#include "pg_trickle/delta/printer.hpp"

namespace pg_trickle::delta {
namespace {

bool is_source_scan(const Node* node) {
  return node->is<Scan>() && node->as<Scan>()->input.kind == Input::Source;
}

// Follows from the two being equal, in a form that an index on the first serves.
Expr indexable_match(const Type& type, ColumnId indexed, ColumnId sought) {
  return sql("{} OR ({} IS NULL AND {} IS NULL)", equal(type, reference(indexed), reference(sought)), indexed,
             sought);
}

// Each of the two ways in which a row index can be on the keys has its condition.
Exprs same_keys(const Builder& builder, const ColumnList& keys, const ColumnList& a, const ColumnList& b) {
  if (keys.empty()) return {};
  const Query& query = builder.plan.query;
  Exprs tests{same_group(query, keys, a, b)};
  const Locator& index = builder.stage.row_index;
  if (index.columns != keys) return tests;
  if (index.kind == Locator::Columns) tests.push_back(indexable_match(query.type(keys[0]), a[0], b[0]));
  if (index.kind == Locator::RowHash &&
      std::ranges::all_of(keys, [&](ColumnId key) { return query.type(key).exact; }))
    tests.push_back(sql("{} = {}", hash_of(index.kind, a), hash_of(index.kind, b)));
  return tests;
}

Rel newly_frozen(const Stage& table) {
  return united(table.columns, {make(Named{"settled", table.columns}), make(Named{"closed", table.columns})});
}

Rel unshadowed(Builder& builder, const Settlement& settlement, const Rel& rows) {
  if (!settlement.shadowed) return rows;
  const ColumnList& keys = *settlement.shadowed;
  const Rel frozen = filter(make(builder.stored(builder.stage.columns)), {settlement.frozen});
  return lacking(builder, lacking(builder, rows, keys, newly_frozen(builder.stage), keys), keys, frozen,
                 keys);
}

Expr is_live(const Settlement& settlement) {
  return sql("NOT {} AND NOT {}", settlement.frozen, settlement.apart);
}

Rel bounded(const Rel& rel, const Exprs& bounds) {
  if (is_source_scan(rel.get())) return within(rel, bounds);
  std::vector<Rel> inputs;
  for (const Rel& input : rel->inputs) inputs.push_back(bounded(input, bounds));
  return make(rel->op, std::move(inputs));
}

}  // namespace

Rel whole_within(const Plan& plan, const Stage& stage, const Exprs& bounds) {
  return bounded(stage.rule.whole(plan, stage), bounds);
}

std::string replace_part_sql(const Plan& plan, const Stage& stage, const Expr& part, const Rel& rows) {
  Builder builder(plan, stage, stage.inputs);
  if (rows) builder.add(filter(rows, {part}), stage.columns);
  const Stored stored = builder.stored(stage.columns);
  builder.remove(filter(make(stored), {part}), stored);
  return builder.sorted();
}

Rel inlined(const Plan& plan, size_t stage, const std::function<Rel(const Rel&)>& read) {
  return transform(plan.stages[stage].rule.whole(plan, plan.stages[stage]), [&](const Rel& rel) {
    const auto* scan = rel->as<Scan>();
    if (scan == nullptr) return rel;
    if (scan->input.kind == Input::Source) return read(rel);
    return rename(inlined(plan, scan->input.index, read), scan->columns, scan->columns);
  });
}

Rel within(const Rel& rows, const Exprs& bounds) {
  Exprs own = bounds;
  std::erase_if(own, [&](const Expr& bound) { return !std::ranges::includes(rows->columns, bound.uses); });
  return filter(rows, own);
}

// The rows that hash as a change does are set aside, and netted with the changes by their images. The others
// stay in a plain scan, so that the source's indexes serve whatever looks them up.
Rel without_changes(Builder& builder, const Rel& scan, const Exprs& bounds, const Named& changes) {
  const Query& query = builder.plan.query;
  const ColumnList& columns = scan->as<Scan>()->columns;
  const ColumnList changed(changes.columns.begin(), changes.columns.end() - 1);
  const Expr same_hash =
      sql("{} = {}", hash_of(Locator::RowHash, columns), hash_of(Locator::RowHash, changed));
  Exprs match{same_hash};
  for (const SourceIndex& index : query.sources[scan->as<Scan>()->input.index].indexes) {
    for (size_t i = 0; i < columns.size() && !index.keys.empty(); ++i) {
      const Column& column = query.columns[columns[i]];
      if (column.source_name == index.keys[0].column && !column.type.equals.empty())
        match.push_back(indexable_match(column.type, columns[i], changed[i]));
    }
  }
  Rel present = semi_join(within(scan, bounds), make(changes), match);
  Rel undone = make(changes);
  const ColumnList weight{builder.compute(present, {"1"})};
  const ColumnList negated{builder.compute(undone, sql("-{}", changes.columns.back()))};
  Rel aside = make(Union{columns + weight, {columns + weight, changed + negated}}, {present, undone});
  const SortKeys by_image{
      {.column = builder.compute(aside, sql("ROW({})", columns)), .by_operator = "OPERATOR(pg_catalog.*<)"}};
  const ColumnList counts = builder.fresh(3);
  const Window equal_rows{{},
                          {{counts[0], {"row_number()"}, by_image},
                           {counts[1], {"rank()"}, by_image},
                           {counts[2], sql("sum({})", weight[0]), by_image, {"RANGE CURRENT ROW"}}}};
  aside = filter(make(equal_rows, {aside}), {sql("{} - {} < {}", counts[0], counts[1], counts[2])});
  aside = make(builder.with("netted", aside, columns + weight));
  Rel all = scan;
  const ColumnList is_scanned{builder.compute(all, {"true"})};
  const ColumnList is_not{builder.compute(aside, {"false"})};
  all = make(Union{columns + is_scanned, {columns + is_scanned, columns + is_not}}, {all, aside});
  return rename(anti_join(all, make(changes), {reference(is_scanned[0]), same_hash}), columns, columns);
}

Rel scan_of(const Plan& plan, int source) {
  for (const Stage& stage : plan.stages) {
    for (const Node* node : nodes(stage.body)) {
      if (is_source_scan(node) && node->as<Scan>()->input.index == source) return make(node->op);
    }
  }
  throw std::logic_error("the plan does not scan that source");
}

bool is_read_opaquely(const Plan& plan, int source) {
  return std::ranges::any_of(plan.stages, [&](const Stage& stage) {
    return std::ranges::any_of(nodes(stage.body), [&](const Node* node) {
      const auto* opaque = node->as<Generate>();
      return opaque != nullptr &&
             std::ranges::count(opaque->sources, source, &std::pair<int, ColumnList>::first) > 0;
    });
  });
}

ColumnList comparable(const Plan& plan, const std::vector<int>& positions) {
  ColumnList columns;
  for (const int position : positions) {
    const ColumnId column = plan.stages.back().columns.at(position);
    if (!plan.query.type(column).equals.empty()) columns.push_back(column);
  }
  return columns;
}

Rel having(Builder& builder, const Rel& rows, const ColumnList& keys, const Rel& others,
           const ColumnList& other_keys) {
  const ColumnList theirs = builder.fresh(keys.size());
  return semi_join(rows, rename(others, other_keys, theirs), same_keys(builder, keys, keys, theirs));
}

Rel lacking(Builder& builder, const Rel& rows, const ColumnList& keys, const Rel& others,
            const ColumnList& other_keys) {
  const ColumnList theirs = builder.fresh(keys.size());
  return anti_join(rows, rename(others, other_keys, theirs), same_keys(builder, keys, theirs, keys));
}

std::string settle_sql(const Plan& plan, const Settlement& settlement) {
  const Stage& table = plan.stages.back();
  Builder builder(plan, table, table.inputs);
  const Stored stored = builder.stored(table.columns);
  builder.add(newly_frozen(table), table.columns);
  builder.remove(filter(make(stored), {settlement.apart}), stored);
  if (const auto& keys = settlement.shadowed) {
    const ColumnId weight = builder.fresh();
    builder.add(unshadowed(builder, settlement, make(Named{"held", table.columns + ColumnList{weight}})),
                table.columns, reference(weight));
    Rel frozen = newly_frozen(table);
    if (settlement.may_be_edited)
      frozen =
          united(table.columns, {frozen, filter(make(builder.stored(table.columns)), {settlement.frozen})});
    builder.remove(having(builder, filter(make(stored), {is_live(settlement)}), *keys, frozen, *keys),
                   stored);
  }
  return builder.sorted();
}

std::string settled_rows_sql(const Plan& plan, const Settlement& settlement, const Rel& query,
                             const Strings& names) {
  const Stage& table = plan.stages.back();
  Builder builder(plan, table, table.inputs);
  Strings items;
  for (size_t i = 0; i < names.size(); ++i)
    items.push_back(fmt::format("{} AS {}", reference(table.columns.at(i)).sql, names[i]));
  const Rel frozen = filter(make(builder.stored(table.columns)), {settlement.frozen});
  const Rel live = unshadowed(builder, settlement, filter(query, {is_live(settlement)}));
  return select(plan, united(table.columns, {frozen, newly_frozen(table), live}), items);
}

}  // namespace pg_trickle::delta
