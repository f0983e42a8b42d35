#include "pg_trickle/delta/stage_sql.hpp"
#include "pg_trickle/delta/printer.hpp"
#include "pg_trickle/delta/probe.hpp"

namespace pg_trickle::delta {
namespace {

std::string replace_with(const Plan& plan, const Stage& stage, const Rel& rows) {
  Builder builder(plan, stage, stage.inputs);
  builder.add(rows, stage.columns);
  const Stored stored = builder.stored(stage.columns);
  builder.remove(make(stored), stored);
  return builder.sorted();
}

// Writes the statements down instead of running them, as if each loop went round once.
class Transcript : public Steps {
 public:
  Transcript(const Plan& plan, const Stage& stage) : plan_(plan), stage_(stage) {}

  std::string text;

  Variant bind(const std::string& name, const std::function<std::string(Builder&)>& query) override {
    Builder builder(plan_, stage_, stage_.inputs);
    text += fmt::format("-- {}:\n{};\n", name, query(builder));
    return {stage_.rule.cost(plan_, stage_).extent == Cost::Change ? 0 : kWholeGroups};
  }

  int64_t advance(const std::string& label, const std::string& name, const std::string& total,
                  const std::function<void(Builder&)>& write) override {
    Builder builder(plan_, stage_, stage_.inputs);
    const bool repeated = bound_.contains(name);
    bound_.insert(name);
    write(builder);
    text += fmt::format("-- {}, added to {}: {}{}\n{};\n", name, total, label,
                        repeated ? ", until there are none" : "", builder.sorted());
    return repeated ? 0 : 1;
  }

  [[nodiscard]] int64_t stored_rows() const override { return 0; }

 private:
  const Plan& plan_;
  const Stage& stage_;
  std::set<std::string> bound_;
};

}  // namespace

std::string delta_sql(const Plan& plan, const Stage& stage, const Changed& changed, const Variant& variant,
                      const Circumstances& circumstances) {
  Builder builder(plan, stage, changed);
  builder.circumstances = circumstances;
  stage.rule.write_delta(builder, variant);
  return builder.sorted();
}

std::string append_sql(const Plan& plan, const Stage& stage) {
  Builder builder(plan, stage, stage.inputs);
  stage.rule.write_delta(builder, {0});
  return builder.unsorted();
}

std::string recompute_sql(const Plan& plan, const Stage& stage) {
  return replace_with(plan, stage, stage.rule.whole(plan, stage));
}

std::string replace_sql(const Plan& plan, const Stage& stage, const std::string& query) {
  return replace_with(plan, stage, make(Generate{{query}, stage.columns}));
}

std::string fill_sql(const Plan& plan, const Stage& stage) {
  return select(plan, stage.rule.whole(plan, stage), names(stage.columns));
}

std::string explained_sql(const Plan& plan, const Stage& stage) {
  if (!stage.rule.traits().has_deltas || stage.inputs.empty()) return recompute_sql(plan, stage);
  Transcript transcript(plan, stage);
  const Variant variant = stage.rule.prepare(plan, stage, transcript).value_or(Variant{0});
  return transcript.text + delta_sql(plan, stage, stage.inputs, variant);
}

}  // namespace pg_trickle::delta
