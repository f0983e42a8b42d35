#include "pg_trickle/api/body_words.hpp"

#include "pg_trickle/analyze/scalar.hpp"

extern "C" {
#include <parser/scanner.h>
}

namespace pg_trickle::api {
namespace {

// A literal is an empty token.
std::vector<std::string> tokens_of(const std::string& body) {
  // scanner.h promises these numbers.
  constexpr int kName = 258;
  constexpr int kOperator = 265;
  const std::span<const uint16> keywords(ScanKeywordTokens, ScanKeywords.num_keywords);
  core_yy_extra_type state{};
  core_yyscan_t scanner = PG(scanner_init(body.c_str(), &state, &ScanKeywords, ScanKeywordTokens));
  std::vector<std::string> tokens;
  core_YYSTYPE value{};
  int position = 0;
  while (const int token = PG(core_yylex(&value, &position, scanner))) {
    tokens.push_back(token <= UCHAR_MAX ? std::string(1, body[position])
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
  CatCList* list = PG(SearchSysCacheList1(cache, CStringGetDatum(name.c_str())));
  for (const CatCTup* member : std::span(list->members, list->n_members))
    found.push_back(*reinterpret_cast<const Form*>(GETSTRUCT(&member->tuple)));
  ReleaseSysCacheList(list);
  return found;
}

// `rest` follows the opening parenthesis of a call.
int count_commas(std::span<const std::string> rest) {
  int commas = 0;
  int depth = 0;
  for (const std::string& token : rest) {
    if (token == "(" || token == "[") ++depth;
    if ((token == ")" || token == "]") && --depth < 0) break;
    if (token == "," && depth == 0) ++commas;
  }
  return commas;
}

}  // namespace

BodyWords::BodyWords(const std::string& body) {
  const std::vector<std::string> tokens = tokens_of(body);
  words = {tokens.begin(), tokens.end()};
  for (size_t i = 0; i + 1 < tokens.size(); ++i) {
    if (tokens[i + 1] != "(") continue;
    for (const FormData_pg_proc& function : rows_named<FormData_pg_proc>(PROCNAMEARGSNSP, tokens[i])) {
      if (function.provariadic != InvalidOid ||
          count_commas(std::span(tokens).subspan(i + 2)) < std::max<int>(function.pronargs, 1))
        functions.insert(function.oid);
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
        functions.insert(op.oprcode);
    }
    for (const FormData_pg_type& type : rows_named<FormData_pg_type>(TYPENAMENSP, word)) {
      if (type.typtype == TYPTYPE_PSEUDO) continue;
      // Every table and view has a type of its name.
      if (type.typrelid == InvalidOid || PG(get_rel_relkind(type.typrelid)) == RELKIND_COMPOSITE_TYPE) {
        types.push_back(type.oid);
      } else if (words.contains("from") || words.contains("table")) {
        relation = type.typrelid;
      }
    }
    if (kTypesByKeyword.contains(word)) types.push_back(kTypesByKeyword.at(word));
  }
}

}  // namespace pg_trickle::api
