#include "pg_trickle/delta/stage_sql.hpp"

namespace pg_trickle::delta {
namespace {

std::string replace_with(const Plan& plan, const Stage& stage, const Rel& rows) {
  Builder builder(plan, stage, stage.inputs);
  builder.add(rows, stage.columns);
  const Stored stored = builder.stored(stage.columns);
  builder.remove(make(stored), stored);
  return builder.sorted();
}

}  // namespace

std::string delta_sql(const Plan& plan, const Stage& stage, const Changed& changed) {
  Builder builder(plan, stage, changed);
  stage.rule.write_delta(builder);
  return builder.sorted();
}

std::string append_sql(const Plan& plan, const Stage& stage) {
  Builder builder(plan, stage, stage.inputs);
  stage.rule.write_delta(builder);
  return builder.unsorted();
}

std::string recompute_sql(const Plan& plan, const Stage& stage) {
  return replace_with(plan, stage, stage.rule.whole(stage));
}

std::string replace_sql(const Plan& plan, const Stage& stage, const std::string& query) {
  return replace_with(plan, stage, make(Generate{{query}, stage.columns}));
}

}  // namespace pg_trickle::delta
