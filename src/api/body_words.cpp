#include "pg_trickle/api/body_words.hpp"

#include "pg_trickle/analyze/scalar.hpp"

extern "C" {
#include <parser/scanner.h>
}

namespace pg_trickle::api {
namespace {

using Tokens = std::vector<std::string>;

// A literal is an empty token, or if quoted a quote and its text.
Tokens tokens_of(const std::string& body, std::map<int, std::string>& literals) {
  // scanner.h promises these numbers.
  constexpr int kName = 258;
  constexpr int kString = 261;
  constexpr int kOperator = 265;
  const std::span<const uint16> keywords(ScanKeywordTokens, ScanKeywords.num_keywords);
  core_yy_extra_type state{};
  core_yyscan_t scanner = PG(scanner_init(body.c_str(), &state, &ScanKeywords, ScanKeywordTokens));
  Tokens tokens;
  core_YYSTYPE value{};
  int position = 0;
  while (const int token = PG(core_yylex(&value, &position, scanner))) {
    if (token == kString) literals[position] = value.str;
    tokens.push_back(token <= UCHAR_MAX ? std::string(1, body[position])
                     : token == kString ? "'" + literals[position]
                     : token == kName || token == kName + 1 || token == kOperator ? value.str
                     : std::ranges::count(keywords, token) > 0                    ? value.keyword
                                                                                  : "");
  }
  PG(scanner_finish(scanner));
  return tokens;
}

template <class Form>
std::vector<Form> rows_named(int cache, const std::string& name) {
  std::vector<Form> found;
  if (name.size() >= NAMEDATALEN) return found;
  CatCList* list = PG(SearchSysCacheList1(cache, CStringGetDatum(name.c_str())));
  for (const CatCTup* member : std::span(list->members, list->n_members))
    found.push_back(*reinterpret_cast<const Form*>(GETSTRUCT(&member->tuple)));
  ReleaseSysCacheList(list);
  return found;
}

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

bool is_among(std::string_view token, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, token) != choices.end();
}

bool is_row_of_relation(const FormData_pg_type& type) {
  return type.typrelid != InvalidOid && PG(get_rel_relkind(type.typrelid)) != RELKIND_COMPOSITE_TYPE;
}

// Every table and view has a type of its name.
std::set<Oid> relations_called(const std::string& name, std::string_view schema = "") {
  // One that does not exist may be a piece of a name that the function builds.
  const Oid named = PG(get_namespace_oid(std::string(schema).c_str(), true));
  std::set<Oid> found;
  for (const FormData_pg_type& type : rows_named<FormData_pg_type>(TYPENAMENSP, name)) {
    if (is_row_of_relation(type) && (named == InvalidOid || type.typnamespace == named))
      found.insert(type.typrelid);
  }
  return found;
}

// A name counts only where an item of a FROM clause can stand.
std::set<Oid> relations_among(const Tokens& tokens) {
  enum Place { Elsewhere, InFrom, InArguments };
  std::vector<Place> places{Elsewhere};  // one for each open parenthesis
  std::set<Oid> found;
  bool at_item = false;
  // Beyond either end, nothing.
  const auto at = [&](size_t i) { return i < tokens.size() ? std::string_view(tokens[i]) : ""; };
  for (size_t i = 0; i < tokens.size(); ++i) {
    const std::string& token = tokens[i];
    if (at_item && (token == "only" || token == "." || at(i + 1) == ".")) continue;
    const bool is_item = std::exchange(at_item, false);
    if (std::set<Oid> named =
            is_item ? relations_called(token, at(i - 1) == "." ? at(i - 2) : "") : std::set<Oid>{};
        !named.empty()) {
      found.merge(named);
    } else if (token == "(") {
      const bool takes_from = is_among(at(i - 1), {"extract", "substring", "trim", "overlay"});
      places.push_back(is_item ? InFrom : takes_from ? InArguments : Elsewhere);
      at_item = is_item;
    } else if (token == ")" && places.size() > 1) {
      places.pop_back();
    } else if (token == "from" && places.back() != InArguments && at(i - 1) != "distinct") {
      places.back() = InFrom;
      at_item = true;
    } else if (is_among(token, {";", "select", "into", "where", "group", "order"})) {
      places.back() = Elsewhere;
    } else {
      at_item = token == "join" || token == "table" || (token == "," && places.back() == InFrom);
    }
  }
  return found;
}

// The server's scanner would fail on another language, and does not look into literals.
Tokens rough_tokens_of(std::string_view body) {
  const auto in_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c > SCHAR_MAX; };
  Tokens tokens;
  bool in_literal = false;
  while (!body.empty()) {
    size_t length = std::max<size_t>(std::ranges::find_if_not(body, in_name) - body.begin(), 1);
    const std::string quoted(body[0] == '"' ? body.substr(1, body.find('"', 1) - 1) : "");
    if (!in_literal && (body.starts_with("--") || body.starts_with("/*"))) {
      length = std::min(body.find(body[0] == '-' ? "\n" : "*/"), body.size()) + (body[0] == '-' ? 1 : 2);
    } else if (!quoted.empty() && !relations_called(quoted).empty()) {
      tokens.push_back(quoted);
      length = quoted.size() + 2;
    } else if (body[0] == '\'') {
      in_literal = !in_literal;
    } else if (body[0] != '"' && body[0] != '|' && std::isspace(static_cast<unsigned char>(body[0])) == 0) {
      std::string& token = tokens.emplace_back(body.substr(0, length));
      std::ranges::transform(token, token.begin(), pg_ascii_tolower);
    }
    body.remove_prefix(std::min(length, body.size()));
  }
  return tokens;
}

}  // namespace

std::set<Oid> relations_named_in(std::string_view body) { return relations_among(rough_tokens_of(body)); }

BodyWords::BodyWords(const std::string& body) {
  const Tokens tokens = tokens_of(body, literals);
  words = {tokens.begin(), tokens.end()};
  relations = relations_among(tokens);
  for (size_t i = 0; i + 1 < tokens.size(); ++i) {
    if (tokens[i + 1] != "(") continue;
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
      if (!analyze::is_builtin(op.oprcode) &&
          pg::CatalogRow<FormData_pg_proc>(PROCOID, op.oprcode)->prolang != ClanguageId)
        calls.emplace(op.oprcode, std::nullopt);
    }
    for (const FormData_pg_type& type : rows_named<FormData_pg_type>(TYPENAMENSP, word)) {
      if (type.typtype != TYPTYPE_PSEUDO && !is_row_of_relation(type)) types.push_back(type.oid);
    }
    if (kTypesByKeyword.contains(word)) types.push_back(kTypesByKeyword.at(word));
  }
}

}  // namespace pg_trickle::api
