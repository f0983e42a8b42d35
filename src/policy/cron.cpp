#include "pg_trickle/policy/schedule.hpp"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

namespace pg_trickle::policy {
namespace {

namespace chrono = std::chrono;

struct Field {
  std::string_view name;
  unsigned min;
  unsigned max;
  // Three letters and a space for each value from `min`.
  std::string_view words;
};

constexpr std::array<Field, 5> kFields{{{"minute", 0, 59, ""},
                                        {"hour", 0, 23, ""},
                                        {"day of month", 1, 31, ""},
                                        {"month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec "},
                                        {"day of week", 0, 7, "sun mon tue wed thu fri sat "}}};

constexpr std::array<std::pair<std::string_view, const char*>, 7> kNicknames{{{"@hourly", "0 * * * *"},
                                                                              {"@daily", "0 0 * * *"},
                                                                              {"@midnight", "0 0 * * *"},
                                                                              {"@weekly", "0 0 * * 0"},
                                                                              {"@monthly", "0 0 1 * *"},
                                                                              {"@yearly", "0 0 1 1 *"},
                                                                              {"@annually", "0 0 1 1 *"}}};

// A leap day falls on every day of the week within this time.
constexpr chrono::days kLongestGap{366 * 40};

unsigned parse_value(std::string_view text, const Field& field) {
  for (unsigned i = 0; i < field.words.size(); i += 4) {
    if (text == field.words.substr(i, 3)) return field.min + i / 4;
  }
  unsigned value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < field.min || value > field.max) {
    throw std::invalid_argument(fmt::format(R"(The cron {} "{}" is not a number from {} to {}.)", field.name,
                                            text, field.min, field.max));
  }
  return value;
}

uint64_t parse_range(std::string_view text, const Field& field) {
  const size_t slash = text.find('/');
  const bool stepped = slash != std::string_view::npos;
  const unsigned step = stepped ? parse_value(text.substr(slash + 1), {"step", 1, field.max + 1, ""}) : 1;
  const std::string_view range = text.substr(0, slash);
  const size_t dash = range.find('-');
  const unsigned first = range == "*" ? field.min : parse_value(range.substr(0, dash), field);
  unsigned last = range == "*" || stepped ? field.max : first;
  if (dash != std::string_view::npos) {
    last = range.substr(dash + 1) == "sun" && field.max == 7 ? 7 : parse_value(range.substr(dash + 1), field);
  }
  if (last < first) throw std::invalid_argument(fmt::format(R"(The cron range "{}" runs backwards.)", range));
  uint64_t bits = 0;
  for (unsigned value = first; value <= last; value += step) bits |= uint64_t{1} << value;
  return bits;
}

uint64_t parse_list(std::string_view text, const Field& field) {
  uint64_t bits = 0;
  for (size_t comma = 0; comma != std::string_view::npos; text.remove_prefix(comma + 1)) {
    comma = text.find(',');
    bits |= parse_range(text.substr(0, comma), field);
  }
  return bits;
}

std::string expand_nickname(const std::string& text) {
  if (!text.starts_with('@')) return text;
  for (const auto& [nickname, expression] : kNicknames) {
    if (text == nickname) return expression;
  }
  throw std::invalid_argument("The named schedules are @hourly, @daily, @weekly, @monthly and @yearly.");
}

bool has(uint64_t bits, uint64_t value) { return ((bits >> value) & 1U) != 0; }

bool fires_on(const Cron& cron, chrono::sys_days day) {
  const chrono::year_month_day date(day);
  const bool by_date = has(cron.days, static_cast<unsigned>(date.day()));
  const bool by_weekday = has(cron.weekdays, chrono::weekday(day).c_encoding());
  return has(cron.months, static_cast<unsigned>(date.month())) &&
         (cron.either_day ? by_date || by_weekday : by_date && by_weekday);
}

}  // namespace

Cron parse_cron(const std::string& text) {
  std::istringstream stream(expand_nickname(text));
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  if (words.size() != kFields.size()) {
    throw std::invalid_argument(
        "A cron expression has five fields: minute, hour, day of month, month and day of week.");
  }
  const auto field = [&](size_t i) { return parse_list(words[i], kFields.at(i)); };
  Cron cron{field(0), field(1), field(2), field(3), field(4), words[2][0] != '*' && words[4][0] != '*'};
  if (has(cron.weekdays, 7)) cron.weekdays |= 1U;
  if (next_firing(cron, Instant()) == Instant::max()) {
    throw std::invalid_argument("The cron expression names a date that never comes.");
  }
  return cron;
}

Instant next_firing(const Cron& cron, Instant after) {
  const chrono::sys_days today = chrono::floor<chrono::days>(after);
  for (chrono::sys_days day = today; day < today + kLongestGap; day += chrono::days(1)) {
    if (!fires_on(cron, day)) continue;
    for (unsigned minute = 0; minute < 24 * 60; ++minute) {
      const Instant firing = day + chrono::minutes(minute);
      if (firing > after && has(cron.hours, minute / 60) && has(cron.minutes, minute % 60)) return firing;
    }
  }
  return Instant::max();
}

}  // namespace pg_trickle::policy
