// Any text is refused with a sentence, or gives a schedule that the timetable can act on.
#include "pg_trickle/policy/schedule.hpp"

#include <cstdlib>
#include <stdexcept>

using namespace std::chrono_literals;
namespace policy = pg_trickle::policy;

namespace {

bool usable(const policy::Schedule& schedule) {
  using Kind = policy::Schedule::Kind;
  if (schedule.kind == Kind::Manual || schedule.kind == Kind::Calculated) return schedule.interval == 0s;
  if (schedule.kind == Kind::Interval) return schedule.interval >= 1ms;
  const policy::Instant now(24h * 20'000);
  const policy::Instant firing = policy::next_firing(schedule.cron, now);
  return schedule.interval >= 1min && firing > now && firing != policy::Instant::max();
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  // SQL text cannot hold a zero byte.
  if (std::string_view(data, size).find('\0') != std::string_view::npos) return 0;
  try {
    if (!usable(policy::parse_schedule({data, size}))) std::abort();
  } catch (const std::invalid_argument& refusal) {
    if (!std::string_view(refusal.what()).ends_with('.')) std::abort();
  }
  return 0;
}
