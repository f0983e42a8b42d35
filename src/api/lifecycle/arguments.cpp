#include "pg_trickle/api/lifecycle/arguments.hpp"

#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/store.hpp"

extern "C" {
#include <parser/parse_type.h>
}

namespace pg_trickle::api {
namespace {

using fmt::format;

std::string trimmed(const std::string& text) {
  constexpr const char* kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

size_t keyword(const std::string& text, const char* parameter, const std::vector<const char*>& choices) {
  const std::string word = trimmed(text);
  for (size_t i = 0; i < choices.size(); ++i) {
    if (pg_strcasecmp(word.c_str(), choices[i]) == 0) return i;
  }
  throw pg::Error(ERRCODE_INVALID_PARAMETER_VALUE, format("invalid {} \"{}\"", parameter, text), "",
                  format("Use one of {}.", fmt::join(choices, ", ")));
}

[[noreturn]] void refuse_query(const std::string& problem, const std::string& hint) {
  throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "the query of a stream table " + problem, "", hint);
}

RawStmt* only_statement(const std::string& text) {
  const std::vector<RawStmt*> statements =
      pg::items<RawStmt>(PG(raw_parser(text.c_str(), RAW_PARSE_DEFAULT)));
  if (statements.size() == 1) return statements[0];
  throw pg::Error(ERRCODE_SYNTAX_ERROR, "the query of a stream table must be exactly one statement",
                  format("It has {}.", statements.size()), "Give one SELECT.");
}

// `analyze` raises errors the server's way.
Query* analyzed_select(const RawStmt* statement, const std::function<Query*()>& analyze) {
  if (!IsA(statement->stmt, SelectStmt))
    refuse_query("must be a SELECT", "Give one SELECT, VALUES or TABLE statement.");
  Query* query = pg::call(analyze);
  if (query->commandType != CMD_SELECT)
    refuse_query("must not contain SELECT INTO", "Remove the INTO clause.");
  return query;
}

// The position of an error is then in the argument, not in the statement that the client sent.
Query* parsed_argument(const std::string& text, const std::function<Query*()>& parse) {
  try {
    return parse();
  } catch (const pg::Error& error) {
    ErrorData* data = error.data();
    if (data->cursorpos > 0) data->internalquery = PG(pstrdup(text.c_str()));
    data->internalpos = std::exchange(data->cursorpos, 0);
    throw;
  }
}

}  // namespace

Query* analyze_select(const std::string& text) {
  RawStmt* statement = only_statement(text);
  return analyzed_select(
      statement, [&] { return parse_analyze_fixedparams(statement, text.c_str(), nullptr, 0, nullptr); });
}

std::string required_text(FunctionCallInfo fcinfo, int position, const char* parameter) {
  if (auto text = pg::text_argument(fcinfo, position)) return *text;
  throw pg::Error(ERRCODE_NULL_VALUE_NOT_ALLOWED, format("{} must not be null", parameter));
}

Query* parse_query(const std::string& text) {
  Query* query = parsed_argument(text, [&] { return analyze_select(text); });
  check_query(query);
  return query;
}

Query* parse_with_parameters(const std::string& text) {
  return parsed_argument(text, [&] {
    RawStmt* statement = only_statement(text);
    std::vector<TypeName*> declared;
    if (IsA(statement->stmt, PrepareStmt)) {
      declared = pg::items<TypeName>(castNode(PrepareStmt, statement->stmt)->argtypes);
      statement->stmt = castNode(PrepareStmt, statement->stmt)->query;
    }
    return analyzed_select(statement, [&] {
      int count = static_cast<int>(declared.size());
      auto* types = static_cast<Oid*>(palloc(sizeof(Oid) * count));
      for (int i = 0; i < count; ++i) types[i] = typenameTypeId(nullptr, declared[i]);
      return parse_analyze_varparams(statement, text.c_str(), &types, &count, nullptr);
    });
  });
}

void check_only_reads(Query* query) {
  if (query->hasModifyingCTE)
    refuse_query("must not write", "Remove the INSERT, UPDATE, DELETE or MERGE from its WITH clause.");
  if (PG(isQueryUsingTempRelation(query))) {
    refuse_query("must not read a temporary table or view",
                 "Other sessions could not refresh it. Use a permanent or unlogged table.");
  }
  pg::walk(pg::node(query), [](Node* node, int) {
    if (IsA(node, Query) && castNode(Query, node)->hasForUpdate) {
      refuse_query("must not lock rows", "Remove FOR UPDATE or FOR SHARE.");
    }
    return true;
  });
}

void check_query(Query* query) {
  check_only_reads(query);
  std::set<std::string> names;
  for (const TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
    if (entry->resjunk || names.insert(entry->resname).second) continue;
    throw pg::Error(ERRCODE_DUPLICATE_COLUMN,
                    format("the query has more than one column named \"{}\"", entry->resname), "",
                    "Give them different names with AS.");
  }
}

void check_schema(Oid schema) {
  if (PG(isAnyTempNamespace(schema))) {
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "a stream table cannot be temporary", "",
                    "Name a permanent schema.");
  }
  if (schema == pg::store_schema()) {
    throw pg::Error(ERRCODE_RESERVED_NAME, format("schema {} is for pg_trickle's own use", pg::kStoreSchema),
                    "", "Name another schema.");
  }
}

void parse_schedule(const std::string& text, catalog::Definition& definition) {
  try {
    const policy::Schedule::Kind kind = catalog::read_schedule(trimmed(text)).kind;
    definition.schedule = kind == policy::Schedule::Kind::Manual       ? "manual"
                          : kind == policy::Schedule::Kind::Calculated ? "calculated"
                                                                       : trimmed(text);
  } catch (const std::invalid_argument& cause) {
    throw pg::Error(
        ERRCODE_INVALID_PARAMETER_VALUE, format("invalid schedule \"{}\"", text), cause.what(),
        "Use a duration such as '30s' or '5 minutes', a cron expression, 'calculated' or 'manual'.");
  }
}

void parse_mode(const std::string& text, catalog::Definition& definition) {
  definition.mode = static_cast<catalog::Mode>(
      keyword(text, "refresh_mode", {"AUTO", "DIFFERENTIAL", "FULL", "IMMEDIATE"}));
}

void parse_visibility(const std::string& text, catalog::Definition& definition) {
  definition.progressive = keyword(text, "visibility", {"atomic", "progressive"}) == 1;
}

void parse_status(const std::string& text, catalog::Definition& definition) {
  definition.suspended = keyword(text, "status", {"ACTIVE", "SUSPENDED"}) == 1;
}

bool owns(Oid relid) {
  const Oid owner = pg::relation_owner(relid);
  return PG(has_privs_of_role(GetUserId(), owner));
}

void require_owner(Oid relid) {
  if (owns(relid)) return;
  throw pg::Error(ERRCODE_INSUFFICIENT_PRIVILEGE, "must be owner of " + pg::relation_name(relid));
}

void require_writable_server() {
  if (!pg::preloaded()) {
    throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "pg_trickle is not in shared_preload_libraries",
                    "",
                    "Add pg_trickle to shared_preload_libraries in postgresql.conf and restart the server.");
  }
  catalog::require_usable_store();
  PG(PreventCommandIfReadOnly("a change to a stream table"));
  PG(PreventCommandIfParallelMode("a change to a stream table"));
}

catalog::Definition stream_table(Oid relid) {
  if (auto definition = catalog::find_definition(relid)) return *definition;
  if (auto definition = citus::find_distributed(relid)) return *definition;
  throw pg::Error(ERRCODE_WRONG_OBJECT_TYPE, format("\"{}\" is not a stream table", PG(get_rel_name(relid))),
                  "",
                  awaits_definition(relid) ? "It was loaded from a dump without its definition. Give it its "
                                             "query with pgtrickle.create_or_replace_stream_table()."
                                           : "pgtrickle.pgt_status() lists the stream tables.");
}

Oid find_relation(const std::string& name) {
  const RangeVar* relation = pg::parse_name(name);
  // Without a lock, the lookup would not hear of a table created since this transaction last took one.
  PG(AcceptInvalidationMessages());
  return PG(RangeVarGetRelid(relation, NoLock, true));
}

catalog::Definition named_stream_table(FunctionCallInfo fcinfo) {
  const std::string name = required_text(fcinfo, 0, "name");
  const Oid relid = find_relation(name);
  if (relid != InvalidOid) return stream_table(relid);
  throw pg::Error(ERRCODE_UNDEFINED_TABLE, format("stream table \"{}\" does not exist", name), "",
                  "pgtrickle.pgt_status() lists the stream tables.");
}

catalog::Definition lock_stream_table(Oid relid) {
  require_writable_server();
  require_owner(relid);
  lock_against_refreshes(relid);
  return stream_table(relid);
}

void lock_against_refreshes(Oid table) {
  // Every change to a distributed one needs the stronger lock.
  const LOCKMODE mode = citus::find_distributed(table) ? ShareRowExclusiveLock : RowExclusiveLock;
  PG(LockRelationOid(table, mode));
  pg::lock(pg::Lock::Refresh, table);
}

}  // namespace pg_trickle::api
