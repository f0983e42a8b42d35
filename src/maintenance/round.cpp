#include "pg_trickle/maintenance/round.hpp"

#include "pg_trickle/capture/buffer.hpp"
#include "pg_trickle/capture/segment.hpp"
#include "pg_trickle/capture/start.hpp"
#include "pg_trickle/capture/stop.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/maintenance/readers.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/lock.hpp"

extern "C" {
#include <common/pg_prng.h>
}

namespace pg_trickle::maintenance {
namespace {

using capture::Capture;
using capture::Segment;
using capture::SourceId;

constexpr int64 kSmallSegment = int64{256} * 1024;
// Going through this much is a twentieth of what a small fold costs a read.
constexpr int64 kWorthRecycling = int64{64} * 1024;
constexpr int64 kSegmentsPerCeiling = 256;
// Each truncation makes the server search all of shared_buffers. This many take a few milliseconds.
constexpr double kBuffersSearchedPerRound = 500'000;
constexpr int64 kSourcesPerSecond = 200;
constexpr int64 kMostSecondsUnseen = 5;
constexpr double kUrgentShare = 0.5;
constexpr double kInvalidationShare = 0.95;

// The active segment then probably has the rest of that load, which readers can skip once it is retired.
bool follows_open_load(const Capture& capture) {
  const auto newest =
      std::ranges::find_if(capture.segments.rbegin(), capture.segments.rend(), &Segment::is_closed);
  return newest != capture.segments.rend() && newest->state == Segment::Retired && newest->closed_by > 0;
}

bool read_by_all(const Capture& capture, const Segment& segment, const Readers& readers) {
  return std::ranges::none_of(readers.frontiers(capture),
                              [&](const auto& frontier) { return capture::needs(frontier, segment); });
}

bool must_rotate(const Capture& capture, int64 active_bytes) {
  return !capture::is_well_placed(capture) ||
         active_bytes >=
             std::max(kSmallSegment, pg::limit_bytes(pg::Component::ChangeBuffer) / kSegmentsPerCeiling);
}

// Readers scan the whole of the active segment, so it is kept small where it could be truncated soon.
bool worth_rotating(const Capture& capture, const Readers& readers, int64 active_bytes) {
  static auto* last_sizes = new std::map<SourceId, int64>;
  const bool is_idle = std::exchange(last_sizes->try_emplace(capture.source, active_bytes).first->second,
                                     active_bytes) == active_bytes;
  // A single page costs less to read again than to recycle.
  if (active_bytes <= BLCKSZ) return false;
  if (std::ranges::any_of(capture.segments, &Segment::is_closed))
    return active_bytes >= kSmallSegment && follows_open_load(capture);
  return active_bytes >= kWorthRecycling ||
         (is_idle && std::ranges::all_of(capture.active_segments(), [&](Oid segment) {
            return read_by_all(capture, {segment, Segment::Active}, readers);
          }));
}

// Rounded at random, so that less than one a round is right on average.
size_t affordable_truncations() {
  return static_cast<size_t>(kBuffersSearchedPerRound / NBuffers + pg_prng_double(&pg_global_prng_state));
}

bool due_for_trimming(const Capture& capture, const Readers& readers) {
  if (std::ranges::count(capture.segments, Segment::Retired, &Segment::state) > 0) return true;
  const auto oldest = std::ranges::find_if(capture.segments, &Segment::is_sealed);
  return oldest != capture.segments.end() && read_by_all(capture, *oldest, readers);
}

// The readers whose frontiers are `lost` will rebuild, and keep no rows in the buffer until then.
void invalidate_readers(const Readers& readers, const catalog::Gap& gap,
                        const std::function<bool(const capture::Frontier&)>& lost) {
  for (const state::State& reader : readers.states) {
    if (!pg::try_lock(pg::Lock::Refresh, reader.table)) continue;
    auto state = state::find_state(reader.table);
    if (!state || !state->frontier || !lost(*state->frontier)) continue;
    state->frontier.reset();
    state->gap = gap;
    save(*state);
    if (gap.cause == catalog::Gap::BufferFull) pg::count_limit_hit(pg::Component::ChangeBuffer);
  }
}

// Those that hold the oldest rows, so that the others need not rebuild.
void invalidate_slowest(const Capture& capture, const Readers& readers) {
  const auto oldest =
      std::ranges::find_if(capture.segments, [](const Segment& s) { return s.state != Segment::Free; });
  invalidate_readers(readers, catalog::gap_in(capture.source.relid, catalog::Gap::BufferFull),
                     [&](const capture::Frontier& frontier) { return capture::needs(frontier, *oldest); });
}

void invalidate_if_stopped(SourceId source, const Readers& readers) {
  // With the lock, nobody starts the capture again and rebuilds a reader in the meantime.
  if (const auto cause =
          pg::try_lock(pg::Lock::Capture, source.relid) ? capture::find_stop(source) : std::nullopt)
    invalidate_readers(readers, catalog::gap_in(source.relid, *cause),
                       [](const capture::Frontier&) { return true; });
}

// A refresh that is running does these for itself, and would have to rebuild twice if we came in between.
bool between_refreshes(const Readers& readers) {
  return std::ranges::all_of(readers.states, [](const state::State& reader) {
    return pg::try_lock(pg::Lock::Refresh, reader.table);
  });
}

// A step that meets a lock is left for the next round.
void run_step(const std::function<void()>& step) {
  try {
    pg::in_transaction([&] {
      const pg::LocalSettings settings;
      settings.set("lock_timeout", "100");
      if (catalog::store_is_usable()) step();
    });
  } catch (const pg::Error& error) {
    if (!pg::is_lock_failure(error)) throw;
    PG(AbortCurrentTransaction());
  }
}

void trim_unless_busy(SourceId source) {
  without_new_readers(source, [](Capture& capture, const Readers& readers) {
    if (capture::buffer_intact(capture)) capture::trim(capture, readers.frontiers(capture));
  });
}

// Among very many sources, looking at each would be most of a round's cost. So those that needed nothing and
// had small buffers are looked at only every few seconds.
struct Survey {
  TimestampTz next_of_all = 0;
  std::set<SourceId> busy;
  std::set<SourceId> beside_intake;
} survey;

class Round {
 public:
  // `readers` must last until run().
  void plan(SourceId source, const Readers& readers) {
    const auto capture = capture::find_capture(source);
    if (capture && readers.active &&
        capture::storage_of(capture->active_segment(source.relid)) == capture::kIntakeStorage)
      survey.beside_intake.insert(source);
    survey.busy.insert(source);
    const size_t steps_before = steps_.size();
    // Waiting for one buffer would hold up the others.
    if (capture && capture::is_buffer_locked(*capture)) return;
    const bool intact = capture && capture::buffer_intact(*capture);
    const bool started = intact && capture::is_started(capture, readers.columns);
    if (!started && capture::find_stop(source))
      steps_.emplace_back([source, &readers] { invalidate_if_stopped(source, readers); });
    if (readers.active && !started) {
      steps_.emplace_back([source, &readers] {
        if (between_refreshes(readers)) capture::start(source, readers.columns);
      });
    }
    if (readers.active && (!started || capture->awaits_validation())) {
      steps_.emplace_back([source, &readers] {
        if (between_refreshes(readers)) capture::validate_after_writers({source}, 0);
      });
    }
    if (!capture) return;
    const int64 bytes = capture::buffer_bytes(*capture);
    watch_ceiling(*capture, readers, bytes);
    if (intact) plan_recycling(*capture, readers);
    if (steps_.size() == steps_before && bytes < kWorthRecycling) survey.busy.erase(source);
  }

  // After the sources.
  void plan_for_intake() {
    if (const Steps rotation = plan_intake(survey.beside_intake.size() > 1, steps_); !rotation.empty())
      worth_rotating_.emplace(capture::active_bytes(capture::find_or_new_capture(capture::kIntake)),
                              rotation);
  }

  std::vector<Oid> run() && {
    size_t affordable = affordable_truncations();
    for (const auto& [bytes, steps] : worth_rotating_) {
      if (affordable-- == 0) break;
      add(steps);
    }
    pg::report_use(pg::Component::ChangeBuffer, largest_buffer_);
    // One source's trouble must not make the buffers of the others grow.
    std::exception_ptr failure;
    for (const auto& step : steps_) {
      if (const auto error = pg::query_error_in([&] { run_step(step); })) {
        PG(AbortCurrentTransaction());
        failure = std::make_exception_ptr(*error);
      }
    }
    if (failure) std::rethrow_exception(failure);
    return std::move(urgent_);
  }

 private:
  void watch_ceiling(const Capture& capture, const Readers& readers, int64 bytes) {
    largest_buffer_ = std::max(largest_buffer_, bytes);
    const double share =
        static_cast<double>(bytes) / static_cast<double>(pg::limit_bytes(pg::Component::ChangeBuffer));
    if (share < kUrgentShare) return;
    for (const state::State& reader : readers.states) urgent_.push_back(reader.table);
    if (share >= kInvalidationShare)
      steps_.emplace_back([capture, &readers] { invalidate_slowest(capture, readers); });
  }

  void plan_recycling(const Capture& capture, const Readers& readers) {
    const int64 active_bytes = capture::active_bytes(capture);
    if (must_rotate(capture, active_bytes)) {
      add(rotation_of(capture.source));
    } else if (worth_rotating(capture, readers, active_bytes)) {
      worth_rotating_.emplace(active_bytes, rotation_of(capture.source));
    } else if (due_for_trimming(capture, readers)) {
      steps_.emplace_back([source = capture.source] { trim_unless_busy(source); });
    }
  }

  // Two transactions, since the seal relies on the rotation having committed.
  static Steps rotation_of(SourceId source) {
    return {[source] { rotate_unless_busy(source); }, [source] { trim_unless_busy(source); }};
  }

  void add(const Steps& steps) { steps_.insert(steps_.end(), steps.begin(), steps.end()); }

  Steps steps_;
  std::multimap<int64, Steps, std::greater<>> worth_rotating_;  // by size
  std::vector<Oid> urgent_;
  int64 largest_buffer_ = 0;
};

}  // namespace

void rotate_unless_busy(SourceId source, bool replace) {
  unless_busy(source, [&](Capture& capture) {
    capture::rotate(capture, replace);
    capture::save(capture);
  });
}

std::vector<Oid> run_round() {
  Assert(!IsTransactionState());
  ReadersBySource all_readers;
  run_step([&] {
    const TimestampTz now = GetCurrentTimestamp();
    if (now < survey.next_of_all && survey.next_of_all - now < kMostSecondsUnseen * USECS_PER_SEC) {
      if (!survey.busy.empty()) all_readers = find_readers(survey.busy);
      std::erase_if(all_readers, [](const auto& entry) { return !survey.busy.contains(entry.first); });
      return;
    }
    all_readers = find_readers();
    const int64 seconds = std::min<int64>(std::ssize(all_readers) / kSourcesPerSecond, kMostSecondsUnseen);
    survey = {now + seconds * USECS_PER_SEC};
    narrow_captures(all_readers);
  });
  Round round;
  run_step([&] {
    for (const auto& [source, readers] : all_readers) round.plan(source, readers);
    round.plan_for_intake();
  });
  return std::move(round).run();
}

}  // namespace pg_trickle::maintenance
