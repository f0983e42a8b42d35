#include "pg_trickle/refresh/table_refresh.hpp"

#include "pg_trickle/analyze/immutability.hpp"
#include "pg_trickle/capture/append.hpp"
#include "pg_trickle/capture/buffer.hpp"
#include "pg_trickle/frozen/freezing.hpp"
#include "pg_trickle/maintenance/at_commit.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/refresh/freshness.hpp"
#include "pg_trickle/refresh/preparation.hpp"
#include "pg_trickle/refresh/progress.hpp"
#include "pg_trickle/refresh/ranges.hpp"
#include "pg_trickle/refresh/row_security.hpp"
#include "pg_trickle/refresh/running_writes.hpp"
#include "pg_trickle/refresh/sinks.hpp"
#include "pg_trickle/refresh/source_delta.hpp"
#include "pg_trickle/state/state.hpp"

namespace pg_trickle::refresh {
namespace {

using catalog::Gap;

double seconds_since(TimestampTz start) {
  return static_cast<double>(GetCurrentTimestamp() - start) / USECS_PER_SEC;
}

// Whether the table is IMMEDIATE, and a refresh for `owner` leaves its stored rows behind its current ones,
// because it or a table above it is paused or somebody else's.
bool is_left_behind(Oid table, Oid owner) {
  const auto definition = catalog::find_definition(table);
  if (!definition || definition->mode != catalog::Mode::Immediate) return false;
  if (!is_refreshed_for(definition, owner)) return !freshness(*definition).pending.empty();
  return std::ranges::any_of(catalog::upstream_tables(*definition),
                             [&](Oid upstream) { return is_left_behind(upstream, owner); });
}

ProgressReport::Phase phase_of(const State& state, const Work& work) {
  if (state.gap == Gap{Gap::NotFilled}) return ProgressReport::Create;
  return work.method == Work::Rebuild ? ProgressReport::Rebuild : ProgressReport::Refresh;
}

}  // namespace

TableRefresh::TableRefresh(const catalog::Definition& definition, const Request& request)
    : request_(request) {
  const pg::Meter meter;
  state::require_current_state(definition.table);
  compiled_ = compile(definition);
  state_ = state::find_state(definition.table).value_or(State{definition.table});
  if (!request.scheduled) {
    refuse_while_writing(definition.table);
    for (const auto& need : compiled_->needs) {
      if (const auto gap = tolerate_running_write(need.first)) lasting_gap_ = gap;
    }
  }
  unwatched_ = prepare_refresh(*compiled_, state_);
  state_.bill += meter.read();
}

bool TableRefresh::is_current() const { return has_current_partitions(*compiled_); }

// The first reason for a rebuild is the one to report.
void TableRefresh::choose(Work::Method method, const catalog::Reason& reason) {
  if (work_.method == Work::Rebuild) return;
  work_.method = method;
  reason_ = reason;
}

void TableRefresh::add_changes(int number, Assessment::Source& source) {
  const capture::SourceId id = compiled_->analysis.sources[number];
  has_events_ = has_events_ || source.changes->has_events();
  // What was last computed from current rows may since have been undone, with nothing for capture to see.
  const bool is_unsettled = (reads_unstored_rows_ || state_.always_stale) &&
                            catalog::find_definition(id.relid) && !compiled_->followed.contains(id.relid);
  // A partition that came and went leaves no row to apply, but rows may have frozen in between.
  const bool concerns_freezing = work_.freezing != nullptr && source.changes->has_events();
  if (source.pending.rows == 0 && !is_unsettled && !concerns_freezing) return;
  const capture::Columns& columns = compiled_->plan().captured.at(number);
  const auto is_for_others = [&](const auto& column) {
    return column.first > 0 && !columns.contains(column.first);
  };
  const std::function count_visible = [&] { return count_changes(*source.changes, id.relid, columns); };
  const bool is_shared = source.capture && std::ranges::any_of(source.capture->since, is_for_others);
  size_.add(id, source.pending.rows, is_shared && may_choose_recompute(*compiled_) ? count_visible : nullptr);
  work_.changed_sources.emplace(number, std::move(source.changes));
}

// Deltas must start from a source's stored rows. A recompute takes its current ones instead, at the price of
// one more when the source has stored them. That one goes by the stored rows, or a busy source would never
// let deltas resume.
std::set<Oid> TableRefresh::choose_stored_sources() {
  const std::set<Oid>& followed = compiled_->followed;
  if (work_.method == Work::Deltas || compiled_->definition.mode == catalog::Mode::Immediate ||
      work_.freezing != nullptr)
    return followed;
  const bool is_ahead = state_.gap && state_.gap->cause == Gap::UpstreamUnstored;
  for (const Oid table : followed) {
    if (!is_left_behind(table, compiled_->owner) ||
        (is_ahead && state::find_state(table).value_or(State{}).data_timestamp > state_.data_timestamp))
      continue;
    if (!lasting_gap_) lasting_gap_ = catalog::gap_in(table, Gap::UpstreamUnstored);
    choose(Work::Rebuild, *lasting_gap_);
    return {};
  }
  return followed;
}

void TableRefresh::find_work(Assessment& assessment) {
  reads_unstored_rows_ = std::ranges::any_of(compiled_->analysis.sources, [&](capture::SourceId source) {
    return catalog::find_definition(source.relid) && !compiled_->followed.contains(source.relid) &&
           compiled_->definition.mode != catalog::Mode::Immediate &&
           is_left_behind(source.relid, compiled_->owner);
  });
  if (assessment.gap) choose(Work::Rebuild, *assessment.gap);
  if (lasting_gap_) choose(Work::Rebuild, *lasting_gap_);
  for (const auto& [id, source] : assessment.sources) {
    if (IsolationUsesXactSnapshot() && has_other_partitions(*compiled_, id))
      choose(Work::Rebuild, catalog::gap_in(id.relid, Gap::MembersChanged));
  }
  for (const auto& [number, columns] : compiled_->plan().captured) {
    const capture::SourceId id = compiled_->analysis.sources[number];
    Assessment::Source& source = assessment.sources.at(id);
    if (work_.method == Work::Deltas) {
      add_changes(number, source);
    } else if (!source.capture || !source.is_valid || !capture::buffer_intact(*source.capture)) {
      unwatched_.insert(id);
    }
  }
  capture::note_buffers_read();

  if (work_.method != Work::Deltas) return;
  if (const Oid source = plan_withdrawals(*compiled_, work_))
    return choose(Work::RecomputeChanged, catalog::gap_in(source, catalog::Reason::PartitionGone));
  // Only deltas can keep deletes from the rows that are freezing.
  if (work_.freezing != nullptr && work_.freezing->advances()) return;
  if (const auto reason = prefer_recompute(*compiled_, state_, size_))
    choose(Work::RecomputeChanged, *reason);
}

void TableRefresh::record(const Done& done) {
  const bool first = state_.gap == Gap{Gap::NotFilled};
  const bool differential = work_.method == Work::Deltas && !done.recomputed;
  const char* action = !done.ran                                 ? "NO_DATA"
                       : differential                            ? "DIFFERENTIAL"
                       : work_.method == Work::Rebuild && !first ? "REINITIALIZE"
                                                                 : "FULL";
  const std::optional<catalog::Reason>& reason = done.gap || !reason_ ? done.recomputed : reason_;
  catalog::record_history(
      {state_.table, started_, started_, action, "COMPLETED", done.rows, "", reason ? reason->words() : ""});
  if (!done.ran) return;
  state_.recomputes_in_a_row =
      differential || first ? 0 : std::min(state_.recomputes_in_a_row, PG_INT32_MAX - 1) + 1;
  if (reason) state_.recompute_cause = reason->cause;
  ++(differential ? state_.differential_refreshes : state_.full_refreshes);
  state_.rows_changed += done.rows.inserted + done.rows.updated + done.rows.deleted;
  state_.refresh_seconds += seconds_since(started_);
}

void TableRefresh::save_state(const Done& done) {
  if (work_.method == Work::Rebuild && is_subscribed(state_.table)) lasting_gap_ = {Gap::Subscribed};
  if (const std::string why = analyze::find_false_immutable(*compiled_->dependencies); !why.empty())
    lasting_gap_ = {Gap::FalseImmutable, why};
  state_.frontier.emplace(GetActiveSnapshot());
  const std::optional<Gap> gap = lasting_gap_ ? lasting_gap_ : done.gap;
  state_.gap =
      gap || unwatched_.empty() ? gap : catalog::gap_in(unwatched_.begin()->relid, Gap::CaptureBeganLater);
  if (work_.method == Work::Deltas || !done.fault.empty()) state_.fault = done.fault;
  state_.unlogged = compiled_->dependencies->unlogged || compiled_->analysis.implicit.unlogged ||
                    std::ranges::any_of(compiled_->storage.tables, pg::is_unlogged);
  if (work_.method == Work::Rebuild && state_.unlogged) state::plant_crash_sentinel(state_.table);
  if (state_.needs != compiled_->needs) {
    maintenance::narrow_at_commit();
    state_.activity.clear();
  }
  if (work_.method != Work::Rebuild) learn_activity(*compiled_, state_, size_, done.cancelled);
  state_.needs = compiled_->needs;
  remember_dependencies(state_, *compiled_->dependencies, compiled_->analysis.implicit);
  for (const auto& [source, partitions] : compiled_->dependencies->partitions)
    changes::remember_partitions(state_.table, source, *partitions);
  state_.owner = compiled_->owner;
  state_.storage = compiled_->storage.version;
  // The clock that the query reads, and an old snapshot, both date from the start of the transaction.
  (done.queued ? state_.queued_timestamp : state_.data_timestamp) =
      state_.always_stale || IsolationUsesXactSnapshot() ? GetCurrentTransactionStartTimestamp() : started_;
  save(state_);
  if (!unwatched_.empty() && !compiled_->definition.suspended)
    maintenance::start_captures_at_commit(state_, unwatched_, !gap);
}

Outcome TableRefresh::run(bool asked_for) {
  const catalog::Definition& definition = compiled_->definition;
  const std::vector<delta::Stage>& stages = compiled_->plan().stages;
  RowSecurityCheck security(*compiled_, request_.defining && asked_for);
  if (state_.queued_timestamp != 0 && !assess(*compiled_, state_, Buffers::None).gap) {
    if (request_.scheduled) return Outcome::Queued;
    const AsOwner owner(definition);
    while (state_.queued_timestamp != 0) apply_next_batch(*compiled_, state_);
  }
  const pg::Meter meter;
  discard_queue(state_);
  PG(CommandCounterIncrement());
  const pg::UseSnapshot with_upstream_changes(GetActiveSnapshot());
  PG(UpdateActiveSnapshotCommandId());
  const InContext own({.stored = {{definition.table}}});
  const auto freezing = frozen::Freezing::of(*compiled_);
  work_.freezing = freezing.get();
  Assessment assessment = assess(*compiled_, state_);
  find_work(assessment);
  const InContext stored({.stored = {{.tables = choose_stored_sources()}}});
  work_.queue = asked_for && request_.scheduled && definition.progressive;
  const bool always_stale = reads_unstored_rows_ || std::ranges::any_of(stages, &delta::Stage::always);
  if (work_.method != Work::Deltas && request_.before_recompute)
    request_.before_recompute(state_.recompute_seconds);
  const double cpu_before = cpu_milliseconds();
  const bool idle =
      work_.method == Work::Deltas && work_.changed_sources.empty() && !always_stale && !has_events_;
  std::optional<Progress> progress;
  if (!idle) progress.emplace(definition.table, phase_of(state_, work_), stages.size());
  const Done done = idle ? Done{} : write_stages(*compiled_, work_, request_);
  if (!idle) check_partitions_read(*compiled_);
  security.finish();
  security.remember(work_.method == Work::Rebuild);
  if (freezing) freezing->finish(!request_.scheduled || work_.method == Work::Rebuild);
  if (done.ran || !request_.scheduled) record(done);
  // A table that reads the clock is never idle: only its state can say when the bound was last looked at.
  if (idle) return freezing && freezing->reads_clock() ? Outcome::Refreshed : Outcome::NothingToDo;

  const bool by_deltas = work_.method == Work::Deltas && !done.recomputed;
  const double milliseconds = cpu_milliseconds() - cpu_before;
  if (by_deltas) learn_delta_cost(*compiled_, state_, size_, milliseconds);
  if (work_.method != Work::Deltas) {
    learn_recompute_cost(state_, milliseconds);
    state_.recompute_seconds = seconds_since(started_);
  }
  state_.always_stale = always_stale;
  state_.bill += meter.read();
  save_state(done);
  if (done.queued) return Outcome::Queued;
  return by_deltas && size_.rows >= kSmallChange ? Outcome::AppliedLargeDelta : Outcome::Refreshed;
}

}  // namespace pg_trickle::refresh
