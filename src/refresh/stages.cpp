#include "pg_trickle/refresh/stages.hpp"

#include "pg_trickle/delta/printer.hpp"
#include "pg_trickle/delta/stage_sql.hpp"
#include "pg_trickle/frozen/freezing.hpp"
#include "pg_trickle/pg/settings.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/refresh/cursor.hpp"
#include "pg_trickle/refresh/overlay.hpp"
#include "pg_trickle/refresh/source_delta.hpp"
#include "pg_trickle/refresh/statements.hpp"

namespace pg_trickle::refresh {
namespace {

using catalog::Reason;
using delta::Input;

SPIPlanPtr whole_query(Compiled& compiled) {
  return compiled.plans.saved("query", [&] {
    // The planner of 15.8 fails to sort by a whole row that it has pulled up.
    return delta::replace_sql(compiled.plan(), compiled.plan().stages.back(),
                              analyze::select_from_view(compiled.definition.query_view) + " OFFSET 0");
  });
}

// No data can cause these in sound SQL, unless a user's function raises them, which then adds its context.
bool is_our_fault(const pg::Error& error) {
  const int category = ERRCODE_TO_CATEGORY(error.sqlstate());
  const std::string_view context = error.data()->context != nullptr ? error.data()->context : "";
  return (category == ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION || category == ERRCODE_INTERNAL_ERROR ||
          category == ERRCODE_FEATURE_NOT_SUPPORTED) &&
         error.sqlstate() != ERRCODE_INSUFFICIENT_PRIVILEGE && context.empty();
}

class Runner {
 public:
  Runner(Compiled& compiled, const Work& work, Destination& destination)
      : compiled_(compiled),
        plan_(compiled.plan()),
        work_(work),
        freezing_(work.freezing),
        destination_(destination),
        method_(work.method) {
    for (const auto& source : work.changed_sources) changed_.insert({Input::Source, source.first});
  }

  Done run() && {
    for (size_t stage = 0; stage < plan_.stages.size() && !done_.gap; ++stage)
      destination_.around_stage(stage, [&] { run_stage(stage); });
    done_.ran = done_.ran || !changed_.empty();
    return std::move(done_);
  }

 private:
  [[nodiscard]] bool has_more_than_delta(size_t index) const {
    return std::ranges::any_of(work_.withdrawn,
                               [&](const Restriction& rows) { return rows.reaches(index); }) ||
           (freezing_ != nullptr && freezing_->settles(index));
  }

  void run_stage(size_t index) {
    const delta::Stage& stage = plan_.stages[index];
    const delta::RuleTraits& rule = stage.rule.traits();
    if (method_ == Work::Deltas && rule.has_deltas) read_sources(stage);
    delta::Changed changed;
    std::ranges::set_intersection(stage.inputs, changed_, std::inserter(changed, changed.end()));
    if (changed.empty() && !stage.always && method_ != Work::Rebuild && !has_more_than_delta(index)) return;
    done_.ran = done_.ran || rule.has_deltas || rule.recomputes;
    const bool is_secured = stage.why.kind == delta::Reason::RowSecurity;
    if (rule.recomputes && !done_.recomputed)
      done_.recomputed = {is_secured ? Reason::RowSecurity : Reason::NoRule, stage.why.words};
    if (method_ == Work::Deltas && rule.has_deltas) {
      if (apply_delta(index, changed)) return;
      PG(CommandCounterIncrement());
      PG(UpdateActiveSnapshotCommandId());
    }
    recompute(index);
  }

  void read_sources(const delta::Stage& stage) {
    for (const Input input : stage.inputs) {
      if (input.kind != Input::Source || !changed_.contains(input) || deltas_.contains(input)) continue;
      auto [rows, only_additions] =
          source_delta(*work_.changed_sources.at(input.index), compiled_.analysis.sources[input.index].relid,
                       plan_.captured.at(input.index));
      if (!rows) return give_up_deltas({Reason::Incomplete});
      done_.ran = true;
      if (rows->size() == 0) done_.cancelled.insert(input.index);
      // With one stage, a row on which it fails would fail the query too, so nothing is lost by streaming.
      appending_ = only_additions && rows->size() > pg::settings().pipeline_batch_size &&
                   plan_.stages.size() == 1 && stage.rule.passes_rows_through(stage);
      offer(input, std::move(rows));
    }
  }

  void offer(Input input, std::unique_ptr<pg::RowStore> rows) {
    if (rows->size() == 0) {
      changed_.erase(input);
      return;
    }
    changed_.insert(input);
    rows->publish(delta::delta_name(input));
    deltas_[input] = std::move(rows);
  }

  // What has been applied is right, so only this stage and the later ones need recomputing.
  void give_up_deltas(const Reason& why) {
    if (!destination_.writes()) throw Unfoldable(why);
    method_ = Work::Rebuild;
    done_.recomputed = why;
  }

  // What went wrong if the SQL fails on the data, and otherwise nothing.
  std::optional<std::string> attempt(const std::function<void()>& run) {
    try {
      run();
      return std::nullopt;
    } catch (const pg::Error& error) {
      if (!pg::is_query_error(error) || !destination_.writes()) throw;
      if (is_our_fault(error)) done_.fault = error.what();
      return error.what();
    }
  }

  // A delta can evaluate rows that never coexisted or are already gone, so its failure proves nothing.
  bool apply_delta(size_t index, const delta::Changed& changed) {
    const delta::Stage& stage = plan_.stages[index];
    const std::string key = plan_key(compiled_, index, deltas_);
    Statements statements(compiled_, index, changed, deltas_, key);
    std::optional<delta::Variant> variant = delta::Variant{0};
    std::unique_ptr<Cursor> changes;
    const auto failure = attempt([&] {
      if (changed.empty()) return;
      if (appending_) {
        const auto sql = [&] { return delta::append_sql(plan_, stage); };
        changes = std::make_unique<Cursor>([&] { return compiled_.plans.saved("append" + key, sql); },
                                           stage.layout());
        changes->on_failure = note_failure_;
      } else if (variant = statements.prepare(); variant && !variant->empty()) {
        changes = statements.open_delta(*variant);
      }
    });
    const bool nothing = !changes && !has_more_than_delta(index);
    if (!failure && variant && (nothing || apply(index, changes.get(), work_.withdrawn))) return true;
    give_up_deltas(failure    ? Reason{Reason::DeltaFailed, "", *failure}
                   : !variant ? Reason{Reason::Cheaper, "", "the change reaches much of a recursion"}
                              : Reason{Reason::RowMissing});
    return false;
  }

  // A stage can evaluate rows that the query's own plan never would. Then the query has the last word.
  void recompute(size_t index) {
    const delta::Stage& stage = plan_.stages[index];
    const auto sql = [&] { return delta::recompute_sql(plan_, stage); };
    std::unique_ptr<Cursor> changes;
    std::optional<catalog::RowCounts> loaded;
    const auto live = freezing_ != nullptr ? freezing_->begin_recompute(index) : std::nullopt;
    const bool is_rebuild = work_.method == Work::Rebuild;
    const int options = CURSOR_OPT_NO_SCROLL | (is_rebuild ? CURSOR_OPT_PARALLEL_OK : 0);
    const auto prepare = [&] {
      return is_rebuild ? compiled_.plans.once(sql(), options)
                        : compiled_.plans.saved("recompute" + plan_key(compiled_, index, {}), sql);
    };
    const auto failure = attempt([&] {
      if (live) {
        changes = open_recompute(compiled_, index, *live, options);
        return;
      }
      if (method_ == Work::Rebuild)
        loaded = destination_.load(index, [&] { return delta::fill_sql(plan_, stage); });
      if (loaded) return;
      changes = std::make_unique<Cursor>(prepare, stage.layout());
    });
    if (loaded) return note_written(index, *loaded);
    if (failure) {
      index = plan_.stages.size() - 1;
      if (freezing_ != nullptr) freezing_->begin_recompute(index);
      changes = std::make_unique<Cursor>([&] { return whole_query(compiled_); }, plan_.stages[index].layout(),
                                         Cursor::Options{.on_failure = note_failure_});
      done_.recomputed = done_.gap = {Reason::StageFailed, "", *failure};
    }
    apply(index, changes.get(), {});
  }

  // `changes` may be null. They know nothing of withdrawn rows, which are derived again instead.
  bool apply(size_t index, Cursor* changes, const std::vector<Restriction>& withdrawn) {
    std::unique_ptr<pg::RowStore> applied;
    std::unique_ptr<DeltaSink> sink = destination_.sink_for(index);
    if (index + 1 < plan_.stages.size() && method_ == Work::Deltas) {
      applied = std::make_unique<pg::RowStore>(weighted_columns(compiled_, index));
      sink = std::make_unique<KeepingSink>(*applied, std::move(sink));
    }
    if (work_.unwanted.contains(index))
      sink = std::make_unique<RestrictedSink>(work_.unwanted.at(index), std::move(sink));
    if (freezing_ != nullptr) sink = freezing_->around(index, std::move(sink));
    for (Restriction rows : withdrawn) {
      if (!rows.reaches(index)) continue;
      if (freezing_ != nullptr) freezing_->spare_from_withdrawal(index, rows);
      auto restricted = std::make_unique<RestrictedSink>(compiled_, index, rows, std::move(sink));
      if (attempt([&] { restricted->replacement = open_recompute(compiled_, index, rows); })) return false;
      sink = std::move(restricted);
    }
    if (changes != nullptr && appending_ && method_ == Work::Deltas) {
      changes->for_each_batch([&](pg::RowStore& rows) { sink->take_additions(rows); });
    } else if (changes != nullptr) {
      changes->net(*sink);
    }
    const std::optional<catalog::RowCounts> counts = sink->finish();
    if (!counts) return false;
    sink.reset();
    note_written(index, *counts);
    if (applied) offer({Input::Stage, static_cast<int>(index)}, std::move(applied));
    return true;
  }

  void note_written(size_t index, const catalog::RowCounts& counts) {
    if (index + 1 == plan_.stages.size()) done_.rows = counts;
    if (counts.batches > 0) changed_.insert({Input::Stage, static_cast<int>(index)});
    destination_.note_written(index, counts);
  }

  Compiled& compiled_;
  const delta::Plan& plan_;
  const Work& work_;
  frozen::Freezing* freezing_;
  Destination& destination_;
  std::function<void(const pg::Error&)> note_failure_ = [this](const pg::Error& error) {
    destination_.note_failure(error);
  };
  Work::Method method_;
  bool appending_ = false;
  delta::Changed changed_;
  Deltas deltas_;
  Done done_;
};

}  // namespace

Done run_stages(Compiled& compiled, const Work& work, Destination& destination) {
  Assert(GetUserId() == compiled.owner);
  const InContext listed({.partitions = compiled.dependencies->partitions});
  const pg::SpiConnection connection;
  if (work.freezing != nullptr) work.freezing->survey(work);
  return Runner(compiled, work, destination).run();
}

Difference compare_with_query(Compiled& compiled) {
  const pg::SpiConnection connection;
  struct Counter : DeltaSink {
    Difference& difference;
    explicit Counter(Difference& total) : difference(total) {}
    void take(std::span<Netter::Version> versions) override {
      for (const Netter::Version& version : versions)
        (version.weight > 0 ? difference.missing : difference.extra) += std::abs(version.weight);
    }
    std::optional<catalog::RowCounts> finish() override { return std::nullopt; }
  };
  Difference difference;
  const auto freezing = frozen::Freezing::of(compiled, false);
  const size_t last = compiled.plan().stages.size() - 1;
  std::unique_ptr<DeltaSink> counter = std::make_unique<Counter>(difference);
  if (freezing) counter = freezing->around(last, std::move(counter));
  const InContext listed({.partitions = compiled.dependencies->partitions});
  Cursor rows([&] { return whole_query(compiled); }, compiled.plan().stages[last].layout());
  rows.net(*counter);
  counter->finish();
  return difference;
}

}  // namespace pg_trickle::refresh
