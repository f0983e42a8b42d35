#include "pg_trickle/analyze/settings_used.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::analyze {
namespace {

using pg::is_among;

bool mentions(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return text.find(part) != text.npos; });
}

// In lower case; nothing unless the argument is a literal.
std::optional<std::string> literal_text(const std::vector<Node*>& arguments, size_t position) {
  const Node* value = position < arguments.size() ? arguments[position] : nullptr;
  if (value == nullptr || !IsA(value, Const) || castNode(Const, value)->consttype != TEXTOID ||
      castNode(Const, value)->constisnull)
    return std::nullopt;
  return pg::lower_case(pg::text_of(castNode(Const, value)->constvalue));
}

SettingNames settings_of_type(Oid type, Form form) {
  const bool parsed = form == Form::Parsed;
  switch (type) {
    case TIMESTAMPTZOID:
      return form == Form::Json ? SettingNames{"TimeZone"} : SettingNames{"TimeZone", "DateStyle"};
    case TIMETZOID:
      return parsed ? SettingNames{"TimeZone"} : SettingNames{};
    case DATEOID:
    case TIMESTAMPOID:
      return form == Form::Json ? SettingNames{} : SettingNames{"DateStyle"};
    case INTERVALOID:
      return {"IntervalStyle"};
    case MONEYOID:
      return {"lc_monetary"};
    case BYTEAOID:
      return parsed ? SettingNames{} : SettingNames{"bytea_output"};
    case XMLOID:
      return parsed ? SettingNames{"xmloption"} : SettingNames{};
    case RECORDOID:
      return {kTheSession};
    default:
      break;
  }
  if (!parsed && (type == FLOAT4OID || type == FLOAT8OID || PG(TypeCategory(type)) == TYPCATEGORY_GEOMETRIC))
    return {"extra_float_digits"};
  if (parsed && PG(type_is_array(type))) return {"array_nulls"};
  const pg::CatalogRow<FormData_pg_type> row(TYPEOID, type);
  const Oid converter = parsed ? row->typinput : row->typoutput;
  if (is_builtin(type) && std::string_view(NameStr(row->typname)).starts_with("reg")) return {"search_path"};
  if (!is_builtin(converter) && PG(func_volatile(converter)) != PROVOLATILE_IMMUTABLE) return {kTheSession};
  return {};
}

// For to_char() and its inverses. `type` is that of the side that is not text.
SettingNames settings_of_pattern(Oid type, const std::optional<std::string>& pattern) {
  const auto may_have = [&](std::initializer_list<std::string_view> codes) {
    return !pattern || mentions(*pattern, codes);
  };
  SettingNames names;
  if (type == TIMESTAMPTZOID) names.insert("TimeZone");
  const bool is_number = PG(TypeCategory(type)) == TYPCATEGORY_NUMERIC;
  if (!is_number && may_have({"tm"})) names.insert("lc_time");
  if (is_number && may_have({"d", "g", "s"})) names.insert("lc_numeric");
  if (is_number && may_have({"l"})) names.insert("lc_monetary");
  return names;
}

// For the stable functions that take or give a time with a zone.
SettingNames settings_of_zoned(const Call& call, std::string_view name, std::span<const Oid> parameters) {
  if (is_among(name, {"now", "transaction_timestamp", "statement_timestamp"})) return {};
  // The last parameter names a zone.
  if (!parameters.empty() && parameters.back() == TEXTOID) return {};
  const std::string field = literal_text(call.arguments, 0).value_or("");
  if (is_among(name, {"extract", "date_part"}) && field == "epoch") return {};
  if (name == "date_trunc" && is_among(field, {"minute", "second", "milliseconds", "microseconds"}))
    return {};
  const auto interval = std::ranges::find(parameters, INTERVALOID);
  if (interval == parameters.end() || call.arguments.size() != parameters.size()) return {"TimeZone"};
  return settings_to_add(call.arguments[interval - parameters.begin()]);
}

// The date of which `node` is the local midnight, or that of its week, month or year.
Node* date_under(Node* node) {
  if (!IsA(node, FuncExpr)) return nullptr;
  const FuncExpr* call = castNode(FuncExpr, node);
  if (call->funcid == F_TIMESTAMPTZ_DATE) return pg::items(call->args)[0];
  return call->funcid == F_DATE_TRUNC_TEXT_TIMESTAMPTZ && literal_text(pg::items(call->args), 0)
             ? date_under(pg::items(call->args)[1])
             : nullptr;
}

}  // namespace

SettingNames settings_used(const Call& call) {
  const pg::Function function(call.function);
  const std::string_view name = NameStr(function->proname);
  const std::span<const Oid> parameters(function->proargtypes.values, function->pronargs);
  const auto involves = [&](Oid type) {
    return function->prorettype == type || std::ranges::count(parameters, type) > 0;
  };
  // Some of these first ones are marked immutable.
  if (name == "quote_ident" ||
      (name == "format" && mentions(literal_text(call.arguments, 0).value_or(""), {"%i", "$i"})))
    return {"quote_all_identifiers"};
  if (is_among(name, {"anytextcat", "textanycat", "array_to_string", "concat", "concat_ws", "format",
                      "quote_literal", "quote_nullable"}))
    return settings_to_convert(call.inputs, Form::Printed);
  if (mentions(name, {"json"}) && mentions(name, {"to_json", "_build_", "_agg"}))
    return settings_to_convert(call.inputs, Form::Json);
  if (name == "age" && call.function != F_AGE_TIMESTAMP_TIMESTAMP && !involves(XIDOID)) return {"TimeZone"};
  for (size_t i = 0;
       i < call.arguments.size() && is_among(name, {"timezone", "date_trunc", "make_timestamptz"}); ++i) {
    // The sets of abbreviations that come with the server disagree on these.
    if (is_among(literal_text(call.arguments, i).value_or(""),
                 {"cst", "east", "est", "ist", "sast", "sat", "wst"}))
      return {"timezone_abbreviations"};
  }
  if (function->provolatile == PROVOLATILE_IMMUTABLE) return {};

  if (name.starts_with("json") && mentions(name, {"_populate_", "_to_record"}))
    return settings_to_convert(call.outputs, Form::Parsed);
  if (is_among(name, {"to_char", "to_date", "to_number", "to_timestamp"}))
    return settings_of_pattern(name == "to_char" ? parameters[0] : function->prorettype,
                               literal_text(call.arguments, 1));
  if (name.starts_with("enum_") ||
      is_among(name, {"convert", "convert_from", "convert_to", "length", "current_database", "pg_typeof"}))
    return {};
  if (name.starts_with("pg_")) return {kTheSession};
  if (name.ends_with("_tz")) return {"TimeZone"};
  if (involves(TIMESTAMPTZOID) || involves(TIMETZOID))
    return function->provolatile == PROVOLATILE_STABLE ? settings_of_zoned(call, name, parameters)
                                                       : SettingNames{kTheSession};
  if (involves(MONEYOID)) return {"lc_monetary"};
  if (involves(TSVECTOROID) || involves(TSQUERYOID) || call.function == F_TS_MATCH_TT)
    return {"default_text_search_config"};
  return {kTheSession};
}

// Days and months are as long as the zone makes them.
SettingNames settings_to_add(Node* interval) {
  const Const* value = IsA(interval, Const) ? castNode(Const, interval) : nullptr;
  const Interval* length =
      value != nullptr && !value->constisnull ? DatumGetIntervalP(value->constvalue) : nullptr;
  if (length != nullptr && length->day == 0 && length->month == 0) return {};
  // As in n * interval '1 hour'.
  for (Node* factor : pg::items(IsA(interval, OpExpr) ? castNode(OpExpr, interval)->args : NIL)) {
    const Oid function = PG(get_opcode(castNode(OpExpr, interval)->opno));
    if ((function == F_INTERVAL_MUL || function == F_MUL_D_INTERVAL) && PG(exprType(factor)) == INTERVALOID)
      return settings_to_add(factor);
  }
  return {"TimeZone"};
}

SettingNames settings_to_convert(const std::vector<Oid>& types, Form form) {
  SettingNames names;
  for (const Oid type : types)
    for_each_type_within(type, [&](Oid part) { names.merge(settings_of_type(part, form)); });
  return names;
}

SettingNames settings_to_read(std::string literal, Oid type) {
  std::ranges::transform(literal, literal.begin(),
                         [](unsigned char c) { return std::isdigit(c) != 0 ? '9' : pg_ascii_tolower(c); });
  SettingNames open{"lc_monetary"};
  // An array or a range has several values.
  for (size_t start = 0, end = 0;
       (start = literal.find_first_not_of("{}[](),\" ", end)) != std::string::npos;) {
    end = literal.find_first_of("{}[](),\"", start);
    const std::string_view value = std::string_view(literal).substr(start, end - start);
    if (is_among(value, {"infinity", "-infinity", "epoch", "empty", "null"})) continue;
    constexpr std::string_view kIsoDate = "9999-99-99";
    const bool is_iso = value.starts_with(kIsoDate);
    if (!is_iso) open.insert("DateStyle");
    if (!mentions(value.substr(is_iso ? kIsoDate.size() : 0), {"+9", "-9", "9z", "utc", "gmt"}) ||
        (!is_iso && !mentions(value, {":"})))
      open.insert("TimeZone");
    // Whether the sign goes for all fields.
    if (value.starts_with('-') && mentions(value, {" 9"})) open.insert("IntervalStyle");
  }
  SettingNames names = settings_to_convert({type}, Form::Parsed);
  if (names.contains("DateStyle") && mentions(literal, {"now", "today", "tomorrow", "yesterday"}))
    names.insert("TimeZone");
  std::erase_if(names, [&](const std::string& name) { return !open.contains(name); });
  return names;
}

Node* date_in_round_trip(Node* node) {
  if (!IsA(node, FuncExpr)) return nullptr;
  const Oid function = castNode(FuncExpr, node)->funcid;
  const std::vector<Node*> arguments = pg::items(castNode(FuncExpr, node)->args);
  const bool returns = function == F_DATE_TIMESTAMPTZ || function == F_TIMESTAMP_TIMESTAMPTZ ||
                       (function == F_TO_CHAR_TIMESTAMPTZ_TEXT &&
                        !mentions(literal_text(arguments, 1).value_or("tz"), {"tz", "of", "tm"}));
  return returns ? date_under(arguments[0]) : nullptr;
}

}  // namespace pg_trickle::analyze
