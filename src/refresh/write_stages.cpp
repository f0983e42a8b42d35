// The destination of a refresh.
#include "pg_trickle/frozen/freezing.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/storage.hpp"
#include "pg_trickle/refresh/cursor.hpp"
#include "pg_trickle/refresh/failing_row.hpp"
#include "pg_trickle/refresh/merger.hpp"
#include "pg_trickle/refresh/optional_indexes.hpp"
#include "pg_trickle/refresh/progress.hpp"
#include "pg_trickle/refresh/stages.hpp"

namespace pg_trickle::refresh {
namespace {

constexpr int64 kRowsWorthAnalyzing = 1000;

class StageTables final : public Destination {
 public:
  StageTables(Compiled& compiled, const Work& work, const Request& request)
      : compiled_(compiled), work_(work), request_(request) {}

  bool queued = false;
  std::map<size_t, int64> updated;  // rows, by stage

  [[nodiscard]] bool writes() const override { return true; }

  void around_stage(size_t stage, const std::function<void()>& run) override {
    PG(CommandCounterIncrement());
    const pg::UseSnapshot with_earlier_stages(GetActiveSnapshot());
    PG(UpdateActiveSnapshotCommandId());
    Progress::advance(stage, 0);
    run();
  }

  std::unique_ptr<DeltaSink> sink_for(size_t index) override {
    const std::vector<delta::Stage>& stages = compiled_.plan().stages;
    auto merger = std::make_unique<Merger>(compiled_, index, after_batch(index));
    // A queued removal has no ctid, and is found by its identity. A gap discards the queue.
    queued = work_.queue && index + 1 == stages.size() && stages[index].row_index == stages[index].identity &&
             !merger->order_matters() && (work_.freezing == nullptr || !work_.freezing->may_freeze_rows());
    if (queued) return queue_for(compiled_.definition.table, stages[index].layout());
    return merger;
  }

  std::optional<catalog::RowCounts> load(size_t stage, const std::function<std::string()>& sql) override {
    std::optional<catalog::RowCounts> counts;
    pg::in_subtransaction([&] {
      const auto loader =
          work_.queue ? nullptr : loader_for(compiled_.storage.tables[stage], after_batch(stage));
      if (!loader) return;
      execute_into(compiled_.plans.once(sql(), CURSOR_OPT_PARALLEL_OK), *loader);
      counts = loader->finish();
    });
    return counts;
  }

  void note_written(size_t stage, const catalog::RowCounts& counts) override {
    updated[stage] += counts.updated;
    queued = queued && counts.batches > 0;
    if (work_.method != Work::Rebuild || counts.inserted < kRowsWorthAnalyzing || queued) return;
    // The next stage and the first deltas are planned before autovacuum comes. A small sample serves them.
    const pg::LocalSettings settings;
    settings.set("default_statistics_target", "10");
    pg::execute("ANALYZE (SKIP_LOCKED) " + compiled_.plan().stages[stage].table);
  }

  // The search runs parts of the query a few times over.
  void note_failure(const pg::Error& error) override {
    constexpr int64 kLeastMs = 5000;
    constexpr int64 kMostMs = 60000;
    constexpr int64 kRuns = 5;
    const int64 limit = kLeastMs + kRuns * TimestampDifferenceMilliseconds(started_, GetCurrentTimestamp());
    if (is_for_owner_) name_failing_row(compiled_, error, static_cast<int>(std::min(limit, kMostMs)));
  }

 private:
  std::function<void(int64)> after_batch(size_t stage) {
    return [this, stage](int64 rows) {
      Progress::advance(stage, rows);
      if (request_.after_batch) request_.after_batch(compiled_.definition.table, rows);
    };
  }

  Compiled& compiled_;
  const Work& work_;
  const Request& request_;
  TimestampTz started_ = GetCurrentTimestamp();
  // Whether the session's role, which gets any error, may be shown rows.
  bool is_for_owner_ = PG(has_privs_of_role(GetOuterUserId(), compiled_.owner));
};

}  // namespace

Done write_stages(Compiled& compiled, const Work& work, const Request& request) {
  StageTables tables(compiled, work, request);
  const AsOwner owner(compiled.definition);
  const pg::LocalSettings settings;
  if (work.method == Work::Rebuild) pg::fit_bulk_work_to_budget(settings);
  Done done = run_stages(compiled, work, tables);
  done.queued = tables.queued;
  if (work.method == Work::Deltas && done.ran && !done.recomputed &&
      compiled.definition.mode != catalog::Mode::Immediate) {
    for (const auto& stage : compiled.storage.optional_indexes)
      review_optional_indexes(compiled, stage.first, tables.updated[stage.first]);
  }
  pg::report_use(pg::Component::DeltaPipeline, 0);
  // Only now, since an error that the query itself raises is not ours.
  if (!done.fault.empty()) {
    pg::warn(fmt::format("pg_trickle generated faulty SQL for {}, and recomputed it instead",
                         pg::final_name(compiled.definition.table)),
             done.fault, "Please report this, with the output of pgtrickle.explain_st().");
  }
  return done;
}

}  // namespace pg_trickle::refresh
