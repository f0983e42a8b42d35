#include "pg_trickle/delta/part_sql.hpp"

#include <algorithm>

#include "pg_trickle/delta/builder.hpp"
#include "pg_trickle/delta/printer.hpp"

namespace pg_trickle::delta {
namespace {

Rel bounded(const Rel& rel, const Exprs& bounds) {
  if (const auto* scan = rel->as<Scan>(); scan != nullptr && scan->input.kind == Input::Source) {
    Exprs own = bounds;
    std::erase_if(own, [&](const Expr& bound) { return !std::ranges::includes(rel->columns, bound.uses); });
    return filter(rel, own);
  }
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

std::string add_lacking_sql(const Plan& plan, const Stage& stage, const Expr& part, const Rel& rows,
                            const ColumnList& keys) {
  Builder builder(plan, stage, stage.inputs);
  const Stored stored = builder.stored(builder.fresh(stage.columns.size()));
  const Expr same =
      keys.empty() ? Expr{"true"} : same_group(plan.query, keys, keys, builder.in_stored(stored, keys));
  builder.add(anti_join(filter(rows, {part}), make(stored), {same}), stage.columns);
  return builder.sorted();
}

std::string around_part_sql(const Plan& plan, const Stage& stage, const Expr& part, const Rel& rows,
                            const Strings& names) {
  Builder builder(plan, stage, stage.inputs);
  Strings items;
  for (size_t i = 0; i < names.size(); ++i)
    items.push_back(fmt::format("{} AS {}", reference(stage.columns.at(i)).sql, names[i]));
  return fmt::format("{}\nUNION ALL\n{}",
                     select(plan, filter(make(builder.stored(stage.columns)), {part}), items),
                     select(plan, filter(rows, {sql("NOT {}", part)}), items));
}

std::string count_part_sql(const Plan& plan, const Stage& stage, const Expr& part) {
  Builder builder(plan, stage, stage.inputs);
  return select(plan, filter(make(builder.stored(stage.columns)), {part}), {"count(*)"});
}

}  // namespace pg_trickle::delta
