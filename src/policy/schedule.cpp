#include "pg_trickle/policy/schedule.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <stdexcept>

namespace pg_trickle::policy {
namespace {

using namespace std::chrono_literals;
using Kind = Schedule::Kind;

constexpr std::string_view kSpaces = " \t\r\n";
constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz";
constexpr Duration kShortest = 1ms;
constexpr Duration kLongest = 24h * 3660;

struct Unit {
  std::string_view spellings;
  Duration length;
};

constexpr std::array<Unit, 6> kUnits{{{" ms msec msecs millisecond milliseconds ", 1ms},
                                      {" s sec secs second seconds ", 1s},
                                      {" m min mins minute minutes ", 1min},
                                      {" h hr hrs hour hours ", 1h},
                                      {" d day days ", 24h},
                                      {" w week weeks ", 24h * 7}}};

std::string_view take_while(std::string_view& text, std::string_view characters) {
  const std::string_view taken = text.substr(0, text.find_first_not_of(characters));
  text.remove_prefix(taken.size());
  return taken;
}

std::string normalized(std::string_view text) {
  take_while(text, kSpaces);
  std::string result(text.substr(0, text.find_last_not_of(kSpaces) + 1));
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

double take_number(std::string_view& text) {
  const std::string_view digits = take_while(text, "0123456789.");
  double number = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  if (error != std::errc() || end != digits.end()) {
    throw std::invalid_argument(
        R"(A schedule is a duration such as "30s", a cron expression, "calculated" or "manual".)");
  }
  return number;
}

Duration unit_length(std::string_view word) {
  for (const Unit& unit : kUnits) {
    if (unit.spellings.find(fmt::format(" {} ", word)) != std::string_view::npos) return unit.length;
  }
  throw std::invalid_argument("Each number in a duration needs one of the units ms, s, m, h, d and w.");
}

double parse_seconds(std::string_view text) {
  double seconds = 0;
  for (bool first = true; first || !text.empty(); first = false) {
    const double number = take_number(text);
    const bool bare = first && text.empty();
    take_while(text, kSpaces);
    seconds += bare ? number : number * in_seconds(unit_length(take_while(text, kLetters)));
    take_while(text, kSpaces);
  }
  return seconds;
}

// A duration has a unit after its first number; a cron expression has another field or more of the first.
bool looks_like_cron(std::string_view text) {
  if (text.starts_with('@') || text.starts_with('*')) return true;
  if (take_while(text, "0123456789").empty()) return false;
  take_while(text, kSpaces);
  return text.find_first_of("0123456789*,-/") == 0;
}

Duration shortest_gap(const Cron& cron) {
  Duration shortest = Duration::max();
  Instant firing = next_firing(cron, Instant());
  for (int i = 0; i < 16; ++i) {
    const Instant next = next_firing(cron, firing);
    shortest = std::min(shortest, next - firing);
    firing = next;
  }
  return shortest;
}

}  // namespace

Schedule every(double seconds) {
  if (seconds < in_seconds(kShortest) || seconds > in_seconds(kLongest)) {
    throw std::invalid_argument("A duration must be between one millisecond and ten years.");
  }
  return {Kind::Interval, scaled(1s, seconds), {}};
}

Schedule parse_schedule(std::string_view text) {
  const std::string clean = normalized(text);
  if (clean == "calculated") return {Kind::Calculated, {}, {}};
  if (clean == "manual") return {Kind::Manual, {}, {}};
  if (!looks_like_cron(clean)) return every(parse_seconds(clean));
  const Cron cron = parse_cron(clean);
  return {Kind::Cron, shortest_gap(cron), cron};
}

void resolve_calculated(std::map<uint32_t, ScheduleNode>& tables, Duration fallback) {
  std::set<uint32_t> read_on_schedule;
  for (const auto& [id, table] : tables) {
    if (table.schedule.kind != Kind::Manual) {
      read_on_schedule.insert(table.upstream.begin(), table.upstream.end());
    }
  }
  std::vector<const ScheduleNode*> known;
  for (auto& [id, table] : tables) {
    const bool calculated = table.schedule.kind == Kind::Calculated;
    if (calculated && !read_on_schedule.contains(id)) table.schedule.interval = fallback;
    if (table.schedule.interval > 0s) known.push_back(&table);
  }
  while (!known.empty()) {
    const ScheduleNode& reader = *known.back();
    known.pop_back();
    for (const uint32_t id : reader.upstream) {
      const auto found = tables.find(id);
      if (found == tables.end() || found->second.schedule.kind != Kind::Calculated) continue;
      Duration& interval = found->second.schedule.interval;
      if (interval > 0s && interval <= reader.schedule.interval) continue;
      interval = reader.schedule.interval;
      known.push_back(&found->second);
    }
  }
}

}  // namespace pg_trickle::policy
