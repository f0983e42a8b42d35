#include "pg_trickle/analyze/body_words.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/functions.hpp"

namespace pg_trickle::analyze {
namespace {

using pg::is_among;
using pg::rows_named;
using pg::Tokens;

// `rest` follows the opening parenthesis of a call.
std::vector<Tokens> arguments_in(std::span<const std::string> rest) {
  std::vector<Tokens> arguments(1);
  int depth = 0;
  for (const std::string& token : rest) {
    if (token == "(" || token == "[") ++depth;
    if ((token == ")" || token == "]") && --depth < 0) break;
    if (token == "," && depth == 0) {
      arguments.emplace_back();
    } else {
      arguments.back().push_back(token);
    }
  }
  return arguments;
}

bool is_row_of_relation(const FormData_pg_type& type) {
  return type.typrelid != InvalidOid && PG(get_rel_relkind(type.typrelid)) != RELKIND_COMPOSITE_TYPE;
}

// Every table and view has a type of its name. A qualifier that is no schema may be a variable.
std::set<Oid> relations_called(const pg::DottedName& name) {
  const Oid schema = PG(get_namespace_oid(name.qualifier.c_str(), true));
  std::set<Oid> found;
  for (const FormData_pg_type& type : rows_named<FormData_pg_type>(TYPENAMENSP, name.name)) {
    if (is_row_of_relation(type) && (schema == InvalidOid || type.typnamespace == schema))
      found.insert(type.typrelid);
  }
  return found;
}

// By its form alone: a number, a variable among `others`, or a cast of one term to timestamp.
bool is_no_date(const Tokens& value, const std::set<std::string>& others) {
  if (value.size() == 1) return value[0] == "0" || others.contains(value[0]);
  const auto is_timestamp = [&](size_t from_end, const char* after) {
    return value.size() > from_end + 1 && value[value.size() - from_end] == "timestamp" &&
           value[value.size() - from_end - 1] == after;
  };
  return is_timestamp(1, "::") || (value[0] == "cast" && is_timestamp(2, "as")) ||
         (value.size() == 2 && value[0] == "timestamp");
}

// `rest` follows the call's opening parenthesis.
bool may_promote_date(const std::string& function, std::span<const std::string> rest,
                      const std::set<std::string>& others) {
  if (!is_among(function, {"date_trunc", "generate_series", "to_char", "age"})) return false;
  const std::vector<Tokens> arguments = arguments_in(rest);
  const auto is_safe = [&](size_t i) {
    return i < arguments.size() && !arguments[i].empty() && is_no_date(arguments[i], others);
  };
  // Only a series with a step is one of times, and one timestamp among its bounds settles their type.
  if (function == "generate_series")
    return arguments.size() > 2 && !is_safe(0) && !is_safe(1) && arguments[2] != Tokens{"0"};
  if (function != "date_trunc") return !is_safe(0) && !(function == "age" && is_safe(1));
  // The zone cancels out when the result is cast back.
  size_t length = arguments.size();
  for (const Tokens& argument : arguments) length += argument.size();
  const bool returns = arguments.size() == 2 && rest.size() > length + 1 && rest[length] == "::" &&
                       is_among(rest[length + 1], {"date", "timestamp"});
  return !is_safe(1) && !returns;
}

}  // namespace

BodyWords::BodyWords(const std::string& body, std::map<std::string, Oid> variables) {
  const Tokens tokens = pg::sql_tokens_of(body, literals);
  words = {tokens.begin(), tokens.end()};
  for (const pg::DottedName& name : pg::relations_named(tokens)) relations.merge(relations_called(name));
  std::set<std::string> no_dates;
  for (size_t i = 0; i + 1 < tokens.size(); ++i) {
    if (tokens[i + 1] == "timestamp" && i > 0 && is_among(tokens[i - 1], {"declare", ";"}))
      variables.try_emplace(tokens[i], TIMESTAMPOID);
  }
  for (const auto& variable : variables) {
    // A block can declare the name again.
    const std::array<std::string, 2> as_date{variable.first, "date"};
    const Oid type = PG(getBaseType(variable.second));
    if (type != DATEOID && !IsPolymorphicType(type) &&
        std::search(tokens.begin(), tokens.end(), as_date.begin(), as_date.end()) == tokens.end())
      no_dates.insert(variable.first);
  }
  for (size_t i = 0; i + 1 < tokens.size(); ++i) {
    if (tokens[i + 1] != "(") continue;
    if (may_promote_date(tokens[i], std::span(tokens).subspan(i + 2), no_dates))
      promoting_calls.insert(tokens[i]);
    const std::vector<Tokens> arguments = arguments_in(std::span(tokens).subspan(i + 2));
    const bool ends_in_literal =
        arguments.size() == 2 && arguments[1].size() == 1 && arguments[1][0].starts_with("'");
    for (const FormData_pg_proc& function : rows_named<FormData_pg_proc>(PROCNAMEARGSNSP, tokens[i])) {
      if (function.provariadic != InvalidOid || std::ssize(arguments) <= std::max<int>(function.pronargs, 1))
        calls.emplace(function.oid,
                      ends_in_literal ? std::optional(arguments[1][0].substr(1)) : std::nullopt);
    }
  }
  static const std::map<std::string, Oid> kTypesByKeyword{
      {"zone", TIMESTAMPTZOID}, {"current_timestamp", TIMESTAMPTZOID},
      {"now", TIMESTAMPTZOID},  {"float", FLOAT8OID},
      {"double", FLOAT8OID},    {"real", FLOAT4OID},
      {"character", TEXTOID},   {"||", TEXTOID}};
  for (const std::string& word : words) {
    for (const FormData_pg_operator& op : rows_named<FormData_pg_operator>(OPERNAMENSP, word)) {
      // An extension's operators share their names with the server's.
      if (!is_builtin(op.oprcode) && pg::Function(op.oprcode)->prolang != ClanguageId)
        calls.emplace(op.oprcode, std::nullopt);
    }
    for (const FormData_pg_type& type : rows_named<FormData_pg_type>(TYPENAMENSP, word)) {
      if (type.typtype != TYPTYPE_PSEUDO && !is_row_of_relation(type)) types.push_back(type.oid);
    }
    if (kTypesByKeyword.contains(word)) types.push_back(kTypesByKeyword.at(word));
  }
}

}  // namespace pg_trickle::analyze
