#include "pg_trickle/delta/groups.hpp"

#include <algorithm>

#include "pg_trickle/delta/indexes.hpp"

namespace pg_trickle::delta {
namespace {

// Looking each group's range up is a scan for each group, unless an index serves it.
bool is_indexed_range(const Query& query, const Rel& rows, const ColumnList& keys, ColumnId key) {
  const std::optional<int> source = source_under(rows);
  const std::optional<Monotone>& monotone = query.columns[key].monotone;
  return monotone && source && rows->columns.contains(monotone->of) &&
         serves(query, {*source, {}, {{monotone->of}}, keys, true});
}

}  // namespace

std::optional<int> stage_holding_keys(const Node& node) {
  const Scan* scan = scan_under(node.inputs[0]);
  const bool holds = scan != nullptr && scan->input.kind == Input::Stage && !group_keys(node).empty() &&
                     std::ranges::includes(set_of(scan->columns), set_of(group_keys(node)));
  return holds ? std::optional(scan->input.index) : std::nullopt;
}

bool has_unsearchable_keys(const Query& query, const Node& top) {
  const Rel& rel = top.inputs[0];
  ColumnSet keys = set_of(group_keys(top));
  return std::ranges::any_of(nodes(rel), [&](const Node* node) {
    if (const auto* all = node->as<Union>()) {
      for (const ColumnList& branch : all->branches)
        keys.merge(set_of(all->in_branch(branch, list_of(keys))));
    }
    if (node->is<Generate>()) return !node->free.empty() && !(node->columns & keys).empty();
    const auto* map = node->as<Map>();
    return map != nullptr && std::ranges::any_of(map->columns, [&](const Computed& computed) {
             const Column& key = query.columns[computed.column];
             const Scan* scan = scan_under(node->inputs[0]);
             const bool indexable = (!key.source_name.empty() || (key.monotone && scan == scan_under(rel))) &&
                                    scan != nullptr && scan->input.kind == Input::Source;
             return keys.contains(computed.column) && !computed.value.uses.empty() && !indexable;
           });
  });
}

void index_groups(Plan& plan, const Stage& stage) {
  const ColumnList& keys = group_keys(*stage.body);
  if (const auto below = stage_holding_keys(*stage.body))
    return index_stage_by_group(plan.query, plan.stages[*below], keys);
  if (!unites_groups(plan, *stage.body)) index_inputs(plan, stage, {keys});
}

std::vector<Matches> rows_of_groups(Builder& builder, const Rel& rows, const ColumnList& keys,
                                    const Named& groups) {
  const Query& query = builder.plan.query;
  const ColumnList sought = builder.fresh(keys.size());
  const Rel wanted = renamed(groups, sought);
  // Groups with a NULL in their key are matched apart, so that the others can use indexes and hashing.
  const Exprs equalities = pairwise_equal(query, keys, sought);
  Exprs ranges;
  Exprs nulls;
  Exprs sought_nulls;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (is_indexed_range(query, rows, keys, keys[i]))
      ranges.push_back(in_range_of(query, keys[i], sought[i]));
    nulls.push_back(is_null(reference(keys[i])));
    sought_nulls.push_back(is_null(reference(sought[i])));
  }
  const Rel with_nulls = filter(wanted, {any_of(sought_nulls)});
  return {{ranges.empty() ? semi_join(semi_join(rows, wanted), wanted, equalities)
                          : for_each_row(wanted, filter(rows, equalities + ranges)),
           wanted},
          {semi_join(filter(semi_join(rows, with_nulls), {any_of(nulls)}), wanted,
                     {same_group(query, keys, keys, sought)}),
           with_nulls}};
}

void rederive_groups(Builder& builder, const Named& affected,
                     const std::function<Rel(const Rel&)>& evaluate) {
  const Node& top = *builder.stage.body;
  const ColumnList& keys = group_keys(top);
  const ColumnList sought = builder.fresh(keys.size());
  const Rel groups = renamed(affected, sought);
  // An aggregate without keys has a row even for no input, so the test for any group stands above it too.
  const auto add = [&](const Matches& part) {
    builder.add(semi_join(evaluate(part.rows), part.any), builder.stage.columns);
  };
  if (keys.empty()) return add({semi_join(top.inputs[0], groups), groups});
  const Expr same = same_group(builder.plan.query, keys, keys, sought);
  if (stage_holding_keys(top)) return add({filter(make(Join{}, {groups, top.inputs[0]}), {same}), groups});
  if (unites_groups(builder.plan, top))
    return add({for_each_row(groups, filter(top.inputs[0], {same})), groups});
  std::ranges::for_each(rows_of_groups(builder, top.inputs[0], keys, affected), add);
}

void remove_groups(Builder& builder, const Named& affected) {
  const ColumnList sought = builder.fresh(affected.columns.size());
  const Stored stored = builder.stored(builder.fresh(builder.stage.columns.size()));
  builder.remove(for_each_row(renamed(affected, sought), builder.stored_group(stored, sought)), stored);
}

bool unites_groups(const Plan& plan, const Node& node) {
  const Node& input = *node.inputs[0];
  const auto* all = input.as<Union>();
  for (size_t i = 0; all != nullptr && i < input.inputs.size(); ++i) {
    const Scan* scan = scan_under(input.inputs[i]);
    if (scan == nullptr || scan->input.kind != Input::Stage) return false;
    const Locator by_group{Locator::KeyHash, all->in_branch(all->branches[i], group_keys(node))};
    if (plan.stages[scan->input.index].identity != by_group ||
        by_group.columns.size() != group_keys(node).size())
      return false;
  }
  return all != nullptr;
}

}  // namespace pg_trickle::delta
