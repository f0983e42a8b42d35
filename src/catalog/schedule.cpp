// A definition's schedule.
#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::catalog {
namespace {

std::optional<double> interval_seconds(const std::string& text) {
  // The server skips stray punctuation, and would read the faulty cron expression '61 * * * *' as 61 seconds.
  if (text.find_first_of("*/") != std::string::npos) return std::nullopt;
  std::optional<double> seconds;
  pg::succeeds([&] {
    // The style decides how far a leading minus sign reaches.
    const pg::LocalSettings settings;
    settings.set("IntervalStyle", "postgres");
    const Interval* interval = DatumGetIntervalP(PG(DirectFunctionCall3(
        interval_in, CStringGetDatum(text.c_str()), ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1))));
    seconds = static_cast<double>(interval->time) / USECS_PER_SEC +
              (static_cast<double>(interval->month) * DAYS_PER_MONTH + interval->day) * SECS_PER_DAY;
  });

  return seconds;
}

}  // namespace

policy::Schedule read_schedule(const std::string& text) {
  try {
    return policy::parse_schedule(text);
  } catch (const std::invalid_argument&) {
    if (const auto seconds = interval_seconds(text)) return policy::every(*seconds);
    throw;
  }
}

}  // namespace pg_trickle::catalog
