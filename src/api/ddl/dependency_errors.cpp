// The server's refusals to drop or change what a query uses, in terms of stream tables.
#include "pg_trickle/api/ddl/statements.hpp"

#include <sstream>

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::api {
namespace {

// As the error's detail has it, in the session's language.
std::string described(Oid relid) {
  const std::string description = pg::described({RelationRelationId, relid, 0});
  return description.empty() ? "(dropped) " : description + " ";
}

// The detail has a line for each dependant. Those of a table's other store objects only repeat its query's.
bool name_stream_table(std::vector<std::string>& lines, const catalog::Definition& definition) {
  std::vector<Oid> others = refresh::stage_tables(definition);
  others.push_back(definition.properties_view);
  const std::string view = described(definition.query_view);
  bool named = false;
  for (std::string& line : lines) {
    const size_t start = line.find(view);
    if (start == std::string::npos) continue;
    line.replace(start, view.size(), fmt::format("stream table {} ", pg::relation_name(definition.table)));
    named = true;
  }
  for (const Oid other : named ? others : std::vector<Oid>{}) {
    const std::string description = described(other);
    std::erase_if(lines,
                  [&](const std::string& line) { return line.find(description) != std::string::npos; });
  }
  return named;
}

void reword(ErrorData& error) {
  std::vector<std::string> lines;
  std::istringstream detail(error.detail);
  for (std::string line; std::getline(detail, line);) lines.push_back(line);
  bool named = false;
  for (const catalog::Definition& definition : catalog::all_definitions())
    named = name_stream_table(lines, definition) || named;
  if (!named) return;
  const std::string text = fmt::format("{}", fmt::join(lines, "\n"));
  error.detail = PG(pstrdup(text.c_str()));
  error.hint =
      PG(pstrdup("Give the stream table a query that does without it, with pgtrickle.alter_stream_table(), "
                 "or drop it with pgtrickle.drop_stream_table()."));
}

}  // namespace

void naming_stream_tables(const std::function<void()>& statement) {
  try {
    statement();
  } catch (const pg::Error& error) {
    const bool refusal = error.sqlstate() == ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST ||
                         error.sqlstate() == ERRCODE_FEATURE_NOT_SUPPORTED;
    if (refusal && error.data()->detail != nullptr) reword(*error.data());
    throw;
  }
}

}  // namespace pg_trickle::api
