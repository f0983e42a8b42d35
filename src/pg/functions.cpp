#include "pg_trickle/pg/functions.hpp"

#include "pg_trickle/pg/result_set.hpp"

extern "C" {
#include <parser/scanner.h>
}

namespace pg_trickle::pg {
namespace {

bool in_name(unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c > SCHAR_MAX; }

template <class InWord>
void add_words(std::string_view body, InWord in_word, std::set<std::string>& found) {
  for (const auto* start = body.begin(); start != body.end();) {
    const auto* end = std::find_if_not(start, body.end(), in_word);
    const std::string word(start, std::min<size_t>(end - start, NAMEDATALEN - 1));
    found.insert({word, lower_case(word)});
    start = std::find_if(end, body.end(), in_word);
  }
}

// Beyond either end, nothing.
std::string_view token_at(const Tokens& tokens, size_t i) {
  return i < tokens.size() ? std::string_view(tokens[i]) : "";
}

DottedName name_at(const Tokens& tokens, size_t i) {
  const auto clipped = [](std::string_view name) { return std::string(name.substr(0, NAMEDATALEN - 1)); };
  return {clipped(token_at(tokens, i - 1) == "." ? token_at(tokens, i - 2) : ""), clipped(tokens[i])};
}

}  // namespace

std::map<std::string, std::string> settings_in(Value column) {
  std::map<std::string, std::string> settings;
  for (const std::string& entry : column ? texts_of(*column) : std::vector<std::string>{})
    settings[lower_case(entry.substr(0, entry.find('=')))] = entry.substr(entry.find('=') + 1);
  return settings;
}

std::string Function::source() const { return text_of(field(Anum_pg_proc_prosrc).value_or(0)); }

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), pg_ascii_tolower);
  return text;
}

bool is_among(std::string_view word, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, word) != choices.end();
}

// The language is unknown, so a dollar sign may be part of a name or a quote before one.
std::set<std::string> words(std::string_view body) {
  std::set<std::string> found;
  add_words(body, in_name, found);
  add_words(
      body, [](char c) { return in_name(c) || c == '$'; }, found);
  add_words(
      body, [](char c) { return c != '"'; }, found);
  add_words(
      body, [](char c) { return std::string_view("+-*/<>=~!@#%^&|`?").find(c) != std::string_view::npos; },
      found);
  return found;
}

Tokens tokens_of(std::string_view body) {
  Tokens tokens;
  bool in_literal = false;
  while (!body.empty()) {
    size_t length = std::max<size_t>(std::ranges::find_if_not(body, in_name) - body.begin(), 1);
    const std::string_view quoted = body[0] == '"' ? body.substr(1, body.find('"', 1) - 1) : "";
    // In other languages such quotes hold a statement.
    const bool is_name = !quoted.empty() && (quoted.find(' ') == quoted.npos ||
                                             is_among(token_at(tokens, tokens.size() - 1),
                                                      {"from", "join", "table", "only", ",", "."}));
    if (!in_literal && (body.starts_with("--") || body.starts_with("/*"))) {
      length = std::min(body.find(body[0] == '-' ? "\n" : "*/"), body.size()) + (body[0] == '-' ? 1 : 2);
    } else if (is_name) {
      tokens.emplace_back(quoted);
      length = quoted.size() + 2;
    } else if (body[0] == '\'') {
      in_literal = !in_literal;
    } else if (body[0] != '"' && body[0] != '|' && std::isspace(static_cast<unsigned char>(body[0])) == 0) {
      tokens.push_back(lower_case(std::string(body.substr(0, length))));
    }
    body.remove_prefix(std::min(length, body.size()));
  }
  return tokens;
}

Tokens sql_tokens_of(const std::string& body, std::map<int, std::string>& literals) {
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
                     : token == kName || token == kName + 1 || token == kOperator    ? value.str
                     : std::ranges::count(keywords, token) > 0                       ? value.keyword
                     : std::isdigit(static_cast<unsigned char>(body[position])) != 0 ? "0"
                     : body.compare(position, 2, "::") == 0                          ? "::"
                                                                                     : "");
  }
  PG(scanner_finish(scanner));
  return tokens;
}

std::vector<DottedName> relations_named(const Tokens& tokens) {
  enum Place { Elsewhere, InFrom, InArguments };
  std::vector<Place> places{Elsewhere};  // one for each open parenthesis
  std::vector<DottedName> found;
  bool at_item = false;
  for (size_t i = 0; i < tokens.size(); ++i) {
    const std::string& token = tokens[i];
    const std::string_view before = token_at(tokens, i - 1);
    if (at_item && (token == "only" || token == "." || token_at(tokens, i + 1) == ".")) continue;
    const bool is_item = std::exchange(at_item, false);
    if (is_item && !is_among(token, {"(", "select", "table"})) {
      found.push_back(name_at(tokens, i));
    } else if (token == "(") {
      const bool takes_from = is_among(before, {"extract", "substring", "trim", "overlay"});
      places.push_back(is_item ? InFrom : takes_from ? InArguments : Elsewhere);
      at_item = is_item;
    } else if (token == ")" && places.size() > 1) {
      places.pop_back();
    } else if (token == "from" && places.back() != InArguments && before != "distinct") {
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

std::vector<DottedName> functions_named(const Tokens& tokens) {
  std::vector<DottedName> found;
  for (size_t i = 0; i + 1 < tokens.size(); ++i) {
    if (tokens[i + 1] == "(") found.push_back(name_at(tokens, i));
  }
  return found;
}

}  // namespace pg_trickle::pg
