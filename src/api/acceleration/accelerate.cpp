// The SQL function that makes the stream table for an application's query.
#include "pg_trickle/api/acceleration/proposal.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/frozen/definition.hpp"
#include "pg_trickle/matching/explain.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/ranges.hpp"
#include "pg_trickle/refresh/refresh.hpp"
#include "pg_trickle/refresh/row_security.hpp"

namespace pg_trickle::api {
namespace {

using fmt::format;

void require_owner_of_sources(Query* level) {
  for (const Oid source : sources_of(level)) {
    if (owns(source)) continue;
    throw pg::Error(ERRCODE_INSUFFICIENT_PRIVILEGE, "must be owner of " + pg::relation_name(source),
                    "A table that answers other roles' queries must belong to an owner of its sources, as an "
                    "index does.",
                    format("Call pgtrickle.accelerate() as {}.", pg::role_name(pg::relation_owner(source))));
  }
}

void require_all_rows_visible(Query* level) {
  const Oid source = source_restricted_for(GetUserId(), level);
  if (source == InvalidOid) return;
  throw pg::Error(
      ERRCODE_INSUFFICIENT_PRIVILEGE,
      "cannot accelerate the query because row security is forced on the owner of " +
          pg::relation_name(source),
      "The stream table must hold the rows of every reader.",
      "Call pgtrickle.accelerate() as a superuser, or as a member of the owner that has BYPASSRLS.");
}

Query* parse_application_query(const std::string& text) {
  try {
    return parse_with_parameters(text);
  } catch (const pg::Error& error) {
    if (error.sqlstate() != ERRCODE_SYNTAX_ERROR || error.data()->hint != nullptr) throw;
    error.data()->hint =
        PG(pstrdup("Give a SELECT with $1, $2 and so on for its parameters, or TABLE and a view's name."));
    throw;
  }
}

// In any schema, since it must not hide what an application finds further along its search path.
bool is_taken(const std::string& name) {
  const pg::RunAs caller(GetUserId());
  return !pg::select_latest(format("SELECT FROM pg_class WHERE relname = {0} UNION ALL SELECT FROM pg_type "
                                   "WHERE typname = {0}",
                                   pg::quote_text(name)))
              .empty();
}

// It lies beside its first source, as an index does. A grant on all tables of another schema, such as one
// of views, would give away rows that the grantee could not read before.
RangeVar* unused_name(const Proposal& proposal) {
  const Oid source = sources_of(proposal.level).front();
  const Oid schema = PG(get_rel_namespace(source));
  const std::string choice = pg::free_name(proposal.name_stem, is_taken);
  return PG(makeRangeVar(get_namespace_name(schema), pstrdup(choice.c_str()), -1));
}

void require_schema_unpublished(const RangeVar* name) {
  const std::string publication = publication_of_new_tables(PG(RangeVarGetCreationNamespace(name)));
  if (publication.empty()) return;
  throw pg::Error(
      ERRCODE_FEATURE_NOT_SUPPORTED,
      format("cannot accelerate the query because publication {} would include its table", publication),
      "A subscriber stops at the first change to a table that it lacks.",
      "Publish a list of tables instead, or give accelerate a name in a schema that is not published.");
}

// A schema tool such as that of Rails restores the table as a plain one, which is then adopted.
catalog::Definition define_unfilled(RangeVar* name, const std::string& sql) {
  catalog::Definition definition{.schedule = "calculated", .mode = catalog::Mode::Immediate};
  definition.rewrite = true;
  definition.typed_query = sql;
  Query* query = parse_query(sql);
  citus::check_rewrite(definition, query);
  const Oid existing = PG(get_relname_relid(name->relname, RangeVarGetCreationNamespace(name)));
  if (existing != InvalidOid && lock_for_adopting(existing)) {
    definition.table = existing;
    frozen::check_adoption(definition);
    redefine({.table = existing}, definition, query, false);
  } else {
    create(name, query, definition);
    activate(definition, false);
  }
  return stream_table(definition.table);
}

// It holds every key's rows, and its readers need no privilege on it.
void keep_private(const catalog::Definition& definition) {
  pg::revoke_all(definition.table);
  if (refresh::exposed_source(definition) == InvalidOid) return;
  pg::execute_internal(
      GetUserId(), format("ALTER TABLE {} ENABLE ROW LEVEL SECURITY", pg::relation_name(definition.table)));
}

bool has_its_index(Oid table, const Proposal& proposal) {
  const std::vector<AttrNumber>& columns = proposal.index_columns;
  const Oid method = PG(get_index_am_oid(proposal.index_method, false));
  return std::ranges::any_of(pg::indexes_of(table), [&](Oid oid) {
    const pg::OpenRelation index(oid, AccessShareLock);
    const std::span keys(index->rd_index->indkey.values, index->rd_index->indnkeyatts);
    return index->rd_rel->relam == method && keys.size() >= columns.size() &&
           std::ranges::equal(keys.first(columns.size()), columns);
  });
}

void require_answer(Query* statement, const Proposal& proposal, Oid table) {
  std::string why;
  for (const matching::Verdict& verdict : matching::verdicts(statement)) {
    if (verdict.table != table) continue;
    if (!verdict.obstacle) return;
    why = verdict.obstacle.words();
  }
  if (proposal.obstacle != nullptr) refuse_obstacle(proposal.obstacle);
  throw pg::Error(
      ERRCODE_FEATURE_NOT_SUPPORTED, "cannot accelerate the query because no table could answer it",
      format("One was tried: {}.", why),
      "Accelerate a subquery of it, or create a stream table and have the application read that.");
}

}  // namespace

PG_TRICKLE_FUNCTION(accelerate) {
  require_writable_server();
  const auto given_name = pg::text_argument(fcinfo, 1);
  RangeVar* name = given_name ? pg::parse_name(*given_name) : nullptr;
  Query* query = parse_application_query(required_text(fcinfo, 0, "query"));
  const Proposal proposal = propose(query);
  require_owner_of_sources(proposal.level);
  Query* statement = as_readers_see_it(query);
  for (Query* level : {statement, proposal.level}) {
    if (const Oid existing = matching::answering_table(level))
      return pg::text_datum(pg::relation_name(existing));
  }

  require_all_rows_visible(proposal.level);
  if (name == nullptr) name = unused_name(proposal);
  require_schema_unpublished(name);
  const catalog::Definition definition = define_unfilled(name, proposal.sql);
  require_answer(statement, proposal, definition.table);
  refresh::refresh(definition.table, {.defining = true});
  keep_private(definition);
  refresh::notice_partitions(*refresh::compile(stream_table(definition.table)));
  const std::string table = pg::relation_name(definition.table);
  if (!proposal.index.empty() && !has_its_index(definition.table, proposal))
    pg::execute_for_user(GetUserId(), format("CREATE INDEX ON {} {}", table, proposal.index));
  if (proposal.is_copy) {
    pg::notice(table + " only copies columns of its source", "",
               "An index on the source may serve as well, and costs less.");
  }
  return pg::text_datum(table);
}

}  // namespace pg_trickle::api
