#include "pg_trickle/maintenance/intake.hpp"

#include "pg_trickle/capture/buffer.hpp"
#include "pg_trickle/capture/intake.hpp"
#include "pg_trickle/pg/lock.hpp"

namespace pg_trickle::maintenance {
namespace {

using capture::kIntake;

// Every refresh looks through the whole intake, which costs little up to here.
constexpr int64 kSmallIntake = int64{32} * 1024;
// Past this, looking through it costs more than any truncation.
constexpr int64 kLargeIntake = int64{1024} * 1024;

// A reader that joins after its source's lock was seen free takes a snapshot that sees all that is drained.
capture::Retained retained_frontiers(const std::set<capture::SourceId>& sources) {
  std::set<capture::SourceId> settled = sources;
  std::erase_if(settled,
                [](capture::SourceId source) { return !pg::is_free(pg::Lock::Retention, source.relid); });
  ReadersBySource readers = find_readers(settled);
  capture::Retained retained;
  for (const capture::SourceId source : settled) {
    const auto capture = capture::find_capture(source);
    retained[source] = capture ? readers[source].frontiers(*capture) : std::vector<capture::Frontier>{};
  }
  return retained;
}

void retire_intake(bool replace) {
  capture::Capture intake = capture::find_capture(kIntake).value_or(capture::Capture{kIntake});
  for (capture::Segment& segment : intake.segments) {
    if (segment.state == capture::Segment::Active) segment.state = capture::Segment::Retired;
  }
  if (replace) capture::rotate(intake);
  capture::save(intake);
}

std::function<void()> unless_intake_busy(const std::function<void()>& step) {
  return [step] {
    if (pg::try_lock(pg::Lock::Capture, kIntake.relid)) step();
  };
}

}  // namespace

IntakeWork plan_intake(size_t sharers) {
  const bool wanted = sharers > 1;
  const capture::Capture intake = capture::find_capture(kIntake).value_or(capture::Capture{kIntake});
  IntakeWork work{.active_bytes = capture::active_bytes(intake)};
  const auto retired =
      std::ranges::count(intake.segments, capture::Segment::Retired, &capture::Segment::state);
  if (retired > 0)
    work.steps.push_back(unless_intake_busy([] { capture::drain_intake(retained_frontiers); }));
  if (std::ranges::any_of(intake.segments, [&](const capture::Segment& segment) {
        return segment.state != capture::Segment::Active &&
               (!wanted || segment.state != capture::Segment::Free);
      }))
    work.steps.push_back(unless_intake_busy([wanted] { capture::empty_intake(wanted); }));
  const auto rotation = unless_intake_busy([wanted] { retire_intake(wanted); });
  const bool active = !intake.active_segments().empty();
  // Commits that wait for a standby can hold a retired segment; the active one is then left to fill.
  if (retired > 1) return work;
  if (wanted != active ||
      (active && (work.active_bytes >= kLargeIntake || !capture::buffer_intact(intake)))) {
    work.steps.push_back(rotation);
  } else if (work.active_bytes >= kSmallIntake) {
    work.rotation = rotation;
  }
  return work;
}

}  // namespace pg_trickle::maintenance
