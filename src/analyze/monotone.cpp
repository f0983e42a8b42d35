// The functions that keep the order of an argument, and the way back from their value to its range.
#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/expression.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::analyze {
namespace {

bool is_positive(Node* constant) {
  Node* number = PG(coerce_to_target_type(nullptr, constant, exprType(constant), FLOAT8OID, -1,
                                          COERCION_IMPLICIT, COERCE_IMPLICIT_CAST, -1));
  const Const* value = number != nullptr ? pg::evaluate(number) : nullptr;
  return value != nullptr && !value->constisnull && DatumGetFloat8(value->constvalue) > 0;
}

bool names_rising_field(Node* field) {
  const Const* name = pg::evaluate(field);
  const char* word = name->constisnull ? "" : PG(TextDatumGetCString(name->constvalue));
  return pg_strcasecmp(word, "epoch") == 0 || pg_strcasecmp(word, "year") == 0;
}

// Whether the result of a call rises with its argument at `moving`, while the others are constant.
bool keeps_order(const std::string& name, const std::vector<Node*>& arguments, size_t moving) {
  static const std::set<std::string> kOfFirst{"date", "timestamp", "timestamptz", "int4",
                                              "int8", "numeric",   "float8",      "floor",
                                              "ceil", "round",     "trunc"};
  if (name == "date_trunc" || name == "date_bin" || name == "timezone") return moving == 1;
  if (name == "extract" || name == "date_part") return moving == 1 && names_rising_field(arguments[0]);
  if (kOfFirst.contains(name)) return moving == 0;
  if (arguments.size() != 2) return false;
  if (name == "*" || (name == "/" && moving == 0)) return is_positive(arguments[1 - moving]);
  return name == "+" || (name == "-" && moving == 0);
}

// Around a change of the clocks, local times are not in the order of their instants. Some zones once moved by
// a day.
constexpr const char* kClockChange =
    "CASE WHEN {0} < '1996-01-01' THEN interval '2 days' ELSE interval '3 hours' END";

// Bounds of a function's argument, given its value.
using Bounds = std::pair<std::string, std::string>;

Bounds widened(const std::string& low, const std::string& high, bool by_clock_change) {
  if (!by_clock_change) return {low, high};
  return {fmt::format("{} - {}", low, kClockChange), fmt::format("{} + {}", high, kClockChange)};
}

std::optional<Bounds> truncation_bounds(Node* unit, bool zoned) {
  const Const* text = constant(unit);
  if (text == nullptr) return std::nullopt;
  std::string name = pg::text_of(text->constvalue);
  std::ranges::transform(name, name.begin(), pg_ascii_tolower);
  if (name.ends_with('s')) name.pop_back();
  constexpr int64 kDay = SECS_PER_DAY;
  const std::map<std::string, int64> seconds{
      {"second", 1},      {"minute", 60},       {"hour", 3600},         {"day", kDay},
      {"week", 7 * kDay}, {"month", 31 * kDay}, {"quarter", 92 * kDay}, {"year", 366 * kDay}};
  const auto length = seconds.find(name);
  if (length == seconds.end()) return std::nullopt;
  // A shorter unit keeps its argument's offset.
  return widened("{0}", fmt::format("{{0}} + interval '{} seconds'", length->second),
                 zoned && length->second >= kDay);
}

}  // namespace

std::optional<RisingCall> as_rising_call(Node* node) {
  if (!IsA(node, FuncExpr) && !IsA(node, OpExpr)) return std::nullopt;
  const Oid type = PG(exprType(node));
  const Oid function = functions_called_by(node)[0];
  if (!is_builtin(function) || (PG(TypeCategory(type)) != TYPCATEGORY_NUMERIC && type != DATEOID &&
                                type != TIMESTAMPOID && type != TIMESTAMPTZOID))
    return std::nullopt;
  const bool call = IsA(node, FuncExpr);
  const std::vector<Node*> arguments =
      pg::items(call ? castNode(FuncExpr, node)->args : castNode(OpExpr, node)->args);
  const auto is_fixed = [](Node* value) {
    return !PG(contain_var_clause(value)) && stability(value).why.empty();
  };
  const auto moving = std::ranges::find_if_not(arguments, is_fixed);
  const std::string name = call ? function_name(function) : PG(get_opname(castNode(OpExpr, node)->opno));
  const bool rises = moving != arguments.end() && std::all_of(moving + 1, arguments.end(), is_fixed) &&
                     keeps_order(name, arguments, moving - arguments.begin());
  return rises ? std::optional(RisingCall{function, arguments, *moving}) : std::nullopt;
}

std::optional<Bounds> argument_bounds(const RisingCall& call) {
  // Bounds are patterns, in which a brace would stand for the value.
  const auto first = [&] {
    const std::string text = PG(deparse_expression(call.arguments[0], NIL, false, true));
    return text.find_first_of("{}") == std::string::npos ? std::optional(text) : std::nullopt;
  };
  switch (call.function) {
    case F_DATE_TRUNC_TEXT_TIMESTAMPTZ_TEXT:
    case F_DATE_TRUNC_TEXT_TIMESTAMPTZ:
    case F_DATE_TRUNC_TEXT_TIMESTAMP:
      return truncation_bounds(call.arguments[0], call.function != F_DATE_TRUNC_TEXT_TIMESTAMP);
    case F_DATE_BIN_INTERVAL_TIMESTAMP_TIMESTAMP:
    case F_DATE_BIN_INTERVAL_TIMESTAMPTZ_TIMESTAMPTZ:
      if (const auto stride = first())
        return Bounds{"{0}", fmt::format("{{0}} + extract(epoch FROM {}) * interval '1 second'", *stride)};
      break;
    case F_TIMEZONE_TEXT_TIMESTAMPTZ:
    case F_TIMEZONE_TEXT_TIMESTAMP:
      if (const auto zone = first()) {
        const std::string back = fmt::format("pg_catalog.timezone({}, {{0}})", *zone);
        return widened(back, back, true);
      }
      break;
    case F_DATE_TIMESTAMP:
      return Bounds{"{0}::timestamp", "{0}::timestamp + interval '24 hours'"};
    case F_DATE_TIMESTAMPTZ: {
      const std::string start = "{0}::timestamptz";
      const auto [low, high] = widened(start, start + " + interval '24 hours'", true);
      // A search for any of the day's rows would first go through the whole margin, which few days need.
      return Bounds{
          fmt::format(
              "CASE WHEN extract(timezone FROM {0}) = extract(timezone FROM {1}) THEN {0} ELSE {1} END",
              start, low),
          high};
    }
    case F_TIMESTAMP_DATE:
    case F_TIMESTAMPTZ_DATE:
      return Bounds{"{0}::date - 1", "{0}::date"};
    case F_INT4DIV:
    case F_INT8DIV:
    case F_INT84DIV:
      // The quotient is rounded towards zero.
      if (const auto divisor = constant_integer(call.arguments[1])) {
        constexpr const char* kEnd = "{{0}}::bigint * {0} {1} CASE WHEN {{0}} {2} 0 THEN {0} - 1 ELSE 0 END";
        return Bounds{fmt::format(kEnd, *divisor, "-", "<="), fmt::format(kEnd, *divisor, "+", ">=")};
      }
      break;
    default:
      break;
  }
  return std::nullopt;
}

}  // namespace pg_trickle::analyze
