#include "pg_trickle/matching/periods.hpp"

#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::matching {
namespace {

constexpr std::array<std::string_view, 8> kUnits{"second", "minute", "hour",    "day",
                                                 "week",   "month",  "quarter", "year"};

std::string literal_in(Node* argument) {
  const Const* text = IsA(argument, Const) ? castNode(Const, argument) : nullptr;
  return text != nullptr && !text->constisnull ? pg::text_of(text->constvalue) : "";
}

std::optional<Period::Unit> unit_named(std::string_view name) {
  if (name.ends_with('s')) name.remove_suffix(1);
  const auto* found = std::ranges::find(kUnits, name);
  return found != kUnits.end() ? std::optional(static_cast<Period::Unit>(found - kUnits.begin()))
                               : std::nullopt;
}

std::optional<Period::Unit> unit_of_field(const std::string& field, bool zoned) {
  if (pg::is_among(field, {"dow", "isodow", "doy"})) return Period::Day;
  if (field == "isoyear") return Period::Week;
  const auto unit = unit_named(field);
  // Seconds have a fraction, and the start of an hour may lie before a change of the clocks.
  return unit && *unit >= (zoned ? Period::Day : Period::Minute) ? unit : std::nullopt;
}

// Truncating to an hour keeps the time's offset. So if the clocks have changed within that hour, the result
// shows another local time, which may be another day's. The first instant after each change is such a time if
// any is.
bool zone_allows(const std::string& zone, Period::Unit kept, Period::Unit wanted) {
  // The zones' histories begin later, and their present rules have repeated by the end.
  constexpr pg_time_t kFrom = -int64{200} * SECS_PER_YEAR;
  constexpr pg_time_t kTo = int64{150} * SECS_PER_YEAR;
  const pg_tz* rules = PG(pg_tzset(zone.c_str()));
  if (rules == nullptr) return false;
  const pg::LocalSettings settings;
  settings.set("TimeZone", zone);
  const Datum shorter = pg::text_datum(kUnits.at(kept));
  const Datum longer = pg::text_datum(kUnits.at(wanted));
  const auto start = [](Datum unit, Datum time) {
    return PG(DirectFunctionCall2(timestamptz_trunc, unit, time));
  };
  long offset = 0;
  int is_summer = 0;
  for (pg_time_t time = kFrom, next = 0; time < kTo; time = next) {
    const int found = pg_next_dst_boundary(&time, &offset, &is_summer, &next, &offset, &is_summer, rules);
    if (found <= 0) return found == 0;
    const Datum change = TimestampTzGetDatum(time_t_to_timestamptz(next));
    if (DatumGetTimestampTz(start(longer, start(shorter, change))) !=
        DatumGetTimestampTz(start(longer, change)))
      return false;
  }
  return true;
}

}  // namespace

std::optional<Period> period_of(Node* expression) {
  if (!IsA(expression, FuncExpr)) return std::nullopt;
  const Oid function = castNode(FuncExpr, expression)->funcid;
  const std::vector<Node*> arguments = pg::items(castNode(FuncExpr, expression)->args);
  if (function == F_DATE_TIMESTAMP || function == F_DATE_TIMESTAMPTZ)
    return Period{Period::Day, arguments[0], false};
  const bool names_zone = function == F_DATE_TRUNC_TEXT_TIMESTAMPTZ_TEXT;
  const bool truncates =
      names_zone || function == F_DATE_TRUNC_TEXT_TIMESTAMPTZ || function == F_DATE_TRUNC_TEXT_TIMESTAMP;
  const bool zoned = function == F_EXTRACT_TEXT_TIMESTAMPTZ || function == F_DATE_PART_TEXT_TIMESTAMPTZ;
  if (!truncates && !zoned && function != F_EXTRACT_TEXT_TIMESTAMP && function != F_DATE_PART_TEXT_TIMESTAMP)
    return std::nullopt;
  const std::string name = pg::lower_case(literal_in(arguments[0]));
  const std::string zone = names_zone ? literal_in(arguments[2]) : "";
  const auto unit = truncates ? unit_named(name) : unit_of_field(name, zoned);
  if (!unit || (names_zone && zone.empty())) return std::nullopt;
  return Period{*unit, arguments[1], truncates, zone};
}

bool determines(const Period& kept, const Period& wanted, const std::string& session_zone) {
  if (kept.unit > wanted.unit || (kept.unit == Period::Week && wanted.unit != Period::Week) ||
      kept.zone != wanted.zone)
    return false;
  if (PG(exprType(kept.time)) != TIMESTAMPTZOID) return true;
  static auto& known = *new std::map<std::tuple<std::string, Period::Unit, Period::Unit>, bool>;
  const std::tuple key{kept.zone.empty() ? session_zone : kept.zone, kept.unit, wanted.unit};
  if (!known.contains(key)) known.emplace(key, std::apply(zone_allows, key));
  return known.at(key);
}

}  // namespace pg_trickle::matching
