#include "pg_trickle/capture/intake.hpp"
#include "pg_trickle/capture/buffer.hpp"
#include "pg_trickle/maintenance/readers.hpp"
#include "pg_trickle/maintenance/round.hpp"
#include "pg_trickle/pg/lock.hpp"

namespace pg_trickle::maintenance {
namespace {

using capture::kIntake;
using capture::Segment;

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

void drain(capture::Capture& intake) { capture::drain_intake(intake, retained_frontiers); }

}  // namespace

// A segment is drained a round after its rotation, when readers that are on time have left nothing to move.
Steps plan_intake(bool wanted, Steps& steps) {
  const capture::Capture seen = capture::find_or_new_capture(kIntake);
  const auto retired = std::ranges::count(seen.segments, Segment::Retired, &Segment::state);
  if (retired > 0) steps.emplace_back([] { unless_busy(kIntake, drain); });
  if (std::ranges::any_of(seen.segments, [&](const Segment& segment) {
        return segment.is_closed() || (!wanted && segment.state == Segment::Free);
      }))
    steps.emplace_back([=] { unless_busy(kIntake, [=](auto& intake) { empty_intake(intake, wanted); }); });
  // Commits that wait for a standby can hold a retired segment; the active one is then left to fill.
  if (retired > 1) return {};
  const auto rotation = [wanted] { rotate_unless_busy(kIntake, wanted); };
  const bool active = !seen.active_segments().empty();
  const int64 bytes = capture::active_bytes(seen);
  if (wanted == active && (!active || (bytes < kLargeIntake && capture::buffer_intact(seen))))
    return bytes >= kSmallIntake ? Steps{rotation} : Steps{};
  steps.emplace_back(rotation);
  return {};
}

}  // namespace pg_trickle::maintenance
