// The SQL function that finds the queries most worth accelerating.
//
// Any role can put a statement into pg_stat_statements, and a superuser may call this. So a statement is
// analysed only if it has no literal, whose input could run a domain's check. It is planned and sampled only
// as the owner of its tables, and only if it uses nothing that this owner does not trust.
#include <cmath>

#include "pg_trickle/api/acceleration/proposal.hpp"
#include "pg_trickle/api/ddl/trusted_objects.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/api/monitoring/monitoring.hpp"
#include "pg_trickle/api/monitoring/sizes.hpp"
#include "pg_trickle/catalog/format.hpp"
#include "pg_trickle/matching/explain.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::api {
namespace {

using fmt::format;

// Rough, but they need only tell seconds from minutes.
constexpr double kSecondsPerRead = 100e-6;
constexpr double kSecondsPerRowRead = 0.5e-6;
constexpr double kSecondsPerCapturedRow = 2e-6;
constexpr double kSecondsPerRowAndStage = 10e-6;

constexpr const char* kNeedsRealText =
    "pg_stat_statements has replaced a constant that is needed. Give pgtrickle.accelerate() the query's real "
    "text.";

struct LoggedStatement {
  std::string text;
  int64 calls;
  double seconds;
  double rows;

  [[nodiscard]] double seconds_saved() const {
    return seconds - static_cast<double>(calls) * kSecondsPerRead - rows * kSecondsPerRowRead;
  }
};

std::string schema_of_statistics() {
  const pg::TextRows found =
      pg::select("SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'pg_stat_statements'");
  if (!found.empty()) return found[0][0];
  throw pg::Error(
      ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
      "pgtrickle.advise() needs pg_stat_statements, which is not installed in this database", "",
      "Add pg_stat_statements to shared_preload_libraries, restart the server, run CREATE EXTENSION "
      "pg_stat_statements, and let the application run for a while.");
}

// What this database has run since pg_stat_statements was reset.
class RecordedWorkload {
 public:
  RecordedWorkload() {
    {
      const pg::RunAs caller(GetUserId());
      const std::string schema = schema_of_statistics();
      for (const auto& row : pg::select(format(
               "SELECT query, sum(calls), (sum(total_exec_time + total_plan_time) * 1000)::bigint, sum(rows) "
               "FROM {}.pg_stat_statements s JOIN pg_database d ON d.oid = dbid WHERE datname = "
               "current_database() "
               "AND queryid IS NOT NULL AND query IS NOT NULL GROUP BY query",
               schema)))
        statements.push_back({row[0], std::stoll(row[1]), std::stod(row[2]) / 1e6, std::stod(row[3])});
      share_of_counts_ = std::stod(pg::select(format(
          "SELECT least(1, extract(epoch FROM clock_timestamp() - s.stats_reset) / "
          "greatest(0.001, extract(epoch FROM clock_timestamp() - coalesce(d.stats_reset, b.stats_reset)))) "
          "FROM {}.pg_stat_statements_info s, pg_stat_database d, pg_stat_bgwriter b "
          "WHERE datname = current_database()",
          schema))[0][0]);
    }
    std::erase_if(statements, [&](const LoggedStatement& statement) { return !keep_or_count(statement); });
    std::ranges::sort(statements, std::greater(), &LoggedStatement::seconds_saved);
  }

  // The statements miss what functions and triggers write, and the server's counts cover a different period.
  [[nodiscard]] double rows_written(Oid source) const {
    double logged = 0;
    double counted = 0;
    for (const Oid table : pg::inheritors(source, NoLock)) {
      if (const auto found = written_.find(table); found != written_.end()) logged += found->second;
      const SourceWrites writes({table, true});
      counted += writes.inserts + writes.updates + writes.deletes;
    }
    return std::max(logged, counted * share_of_counts_);
  }

  std::vector<LoggedStatement> statements;  // the queries, by what they could save

 private:
  bool keep_or_count(const LoggedStatement& statement) {
    const pg::Arena arena;
    const pg::AllocateIn scratch(arena.get());
    Node* parsed = nullptr;
    const bool is_sql = pg::succeeds([&] {
      const auto all = pg::items<RawStmt>(PG(raw_parser(statement.text.c_str(), RAW_PARSE_DEFAULT)));
      parsed = all.size() == 1 ? all[0]->stmt : nullptr;
      if (parsed != nullptr && IsA(parsed, PrepareStmt)) parsed = castNode(PrepareStmt, parsed)->query;
      if (const RangeVar* target = parsed != nullptr ? target_of(parsed) : nullptr)
        written_[PG(RangeVarGetRelid(target, NoLock, true))] += statement.rows;
    });
    // A constant as in interval '1 day' leaves text that is not SQL.
    const pg::Tokens words = is_sql ? pg::Tokens{} : pg::tokens_of(statement.text);
    const bool is_query = is_sql ? parsed != nullptr && IsA(parsed, SelectStmt)
                                 : !words.empty() && pg::is_among(words[0], {"select", "with"});
    return is_query && statement.seconds_saved() > 0;
  }

  static const RangeVar* target_of(Node* statement) {
    if (IsA(statement, InsertStmt)) return castNode(InsertStmt, statement)->relation;
    if (IsA(statement, UpdateStmt)) return castNode(UpdateStmt, statement)->relation;
    if (IsA(statement, DeleteStmt)) return castNode(DeleteStmt, statement)->relation;
    return IsA(statement, MergeStmt) ? castNode(MergeStmt, statement)->relation : nullptr;
  }

  std::map<Oid, double> written_;
  double share_of_counts_ = 1;
};

struct Suggestion {
  LoggedStatement statement;
  double upkeep = 0;
  std::optional<int64> bytes{};
  std::string note{};  // empty if it can be accelerated as it stands

  [[nodiscard]] double gain() const { return statement.seconds_saved() - upkeep; }
};

// The role that could accelerate a query of these tables, if the caller can act as it; else InvalidOid.
Oid common_owner(const std::vector<Oid>& sources) {
  for (const Oid candidate : sources) {
    const Oid role = pg::relation_owner(candidate);
    const auto qualifies = [&](Oid source) {
      const Oid owner = pg::relation_owner(source);
      return source >= FirstNormalObjectId && PG(get_rel_namespace(source)) != pg::store_schema() &&
             !catalog::find_definition(source) && PG(has_privs_of_role(role, owner));
    };
    if (owns(candidate) && std::ranges::all_of(sources, qualifies)) return role;
  }
  return InvalidOid;
}

// For a statement that cannot be analysed, the tables that its words seem to name.
std::vector<Oid> tables_named_in(const std::string& text) {
  std::vector<Oid> tables;
  for (const pg::DottedName& name : pg::relations_named(pg::tokens_of(text))) {
    const Oid schema =
        name.qualifier.empty() ? InvalidOid : PG(get_namespace_oid(name.qualifier.c_str(), true));
    const Oid table = name.qualifier.empty() ? PG(RelnameGetRelid(name.name.c_str()))
                                             : PG(get_relname_relid(name.name.c_str(), schema));
    if (table != InvalidOid && std::ranges::count(tables, table) == 0) tables.push_back(table);
  }
  return tables;
}

double upkeep_of(const RecordedWorkload& workload, const std::vector<Oid>& sources, size_t stages) {
  double rows = 0;
  for (const Oid source : sources) rows += workload.rows_written(source);
  return rows * (kSecondsPerCapturedRow + kSecondsPerRowAndStage * static_cast<double>(stages));
}

bool does_real_work(Query* expanded) {
  return count_tables(expanded) > 1 || pg::contains(pg::node(expanded), [](Node* node, int) {
           const Query* level = IsA(node, Query) ? castNode(Query, node) : nullptr;
           return level != nullptr && (level->hasAggs || level->hasWindowFuncs || level->groupClause != NIL ||
                                       level->distinctClause != NIL);
         });
}

// Nothing if a table would not help, or one answers it already. Throws if there can be none.
std::optional<Suggestion> weigh(const RecordedWorkload& workload, Suggestion suggestion, Query* query) {
  Query* expanded = as_readers_see_it(query);
  const std::vector<Oid> sources = sources_of(expanded);
  const Oid owner = common_owner(sources);
  // A table for a query that only filters would be a copy. An index serves it better.
  if (owner == InvalidOid || !does_real_work(expanded)) return std::nullopt;
  suggestion.upkeep = upkeep_of(workload, sources, 2);
  if (const std::string object = untrusted_object_in(query, owner); !object.empty()) {
    suggestion.note = format(
        "It uses {}, which {} does not own. If you trust it, give the query to "
        "pgtrickle.accelerate().",
        object, pg::role_name(owner));
    return suggestion;
  }
  const pg::RunAs as_owner(owner, namespace_search_path);
  if (matching::answering_table(expanded) != InvalidOid) return std::nullopt;
  const Proposal proposal = propose(query);
  if (const Oid forced = source_restricted_for(owner, expanded)) {
    suggestion.note = format(
        "Row security is forced on the owner of {}. Give the query to pgtrickle.accelerate() as a role that "
        "bypasses it.",
        pg::relation_name(forced));
    return suggestion;
  }
  bool can_be_kept = false;
  with_draft(parse_query(proposal.sql), catalog::Mode::Immediate, [&](const refresh::Compiled& compiled) {
    can_be_kept = std::ranges::none_of(compiled.plan().stages, &delta::Stage::is_recomputed);
    suggestion.upkeep = upkeep_of(workload, sources, compiled.plan().stages.size());
    if (!can_be_kept || suggestion.gain() <= 0) return;
    suggestion.bytes = 0;
    for (const int64 bytes : estimated_bytes(compiled)) *suggestion.bytes += bytes;
  });
  return can_be_kept ? std::optional(suggestion) : std::nullopt;
}

bool has_literal(const std::string& text) {
  std::map<int, std::string> literals;
  pg::sql_tokens_of(text, literals);
  return !literals.empty();
}

// Whether the error may come of a parameter that stands where a constant was.
bool comes_of_lost_constant(const pg::Error& error) {
  static constexpr std::array kStates = {ERRCODE_SYNTAX_ERROR,
                                         ERRCODE_GROUPING_ERROR,
                                         ERRCODE_AMBIGUOUS_FUNCTION,
                                         ERRCODE_UNDEFINED_FUNCTION,
                                         ERRCODE_DATATYPE_MISMATCH,
                                         ERRCODE_INDETERMINATE_DATATYPE,
                                         ERRCODE_INVALID_COLUMN_REFERENCE};
  return dynamic_cast<const UnkeyedParameter*>(&error) != nullptr ||
         std::ranges::count(kStates, error.sqlstate()) > 0;
}

// For a statement that cannot be analysed, only its words tell whether it reads our tables and does real
// work.
std::optional<Suggestion> weigh_words(const RecordedWorkload& workload, const LoggedStatement& statement) {
  const std::vector<Oid> tables = tables_named_in(statement.text);
  const bool does_work =
      tables.size() > 1 || std::ranges::any_of(pg::tokens_of(statement.text), [](const std::string& word) {
        return pg::is_among(word, {"group", "distinct", "over", "join", "count", "sum", "avg", "min", "max"});
      });
  if (!does_work || statement.text.find('$') == std::string::npos || common_owner(tables) == InvalidOid)
    return std::nullopt;
  return Suggestion{statement, upkeep_of(workload, tables, 2), std::nullopt, kNeedsRealText};
}

std::optional<Suggestion> consider(const RecordedWorkload& workload, const LoggedStatement& statement) {
  std::optional<Suggestion> suggestion;
  try {
    // It is rolled back, so that we keep no lock on the tables of a query that we pass over.
    tentatively([&] {
      // A literal stays where GROUP BY or ORDER BY repeats a selected expression, which has lost its own.
      suggestion = has_literal(statement.text)
                       ? weigh_words(workload, statement)
                       : weigh(workload, {statement}, parse_with_parameters(statement.text));
    });
  } catch (const pg::Error& error) {
    if (!pg::is_query_error(error)) throw;
    if (comes_of_lost_constant(error)) suggestion = weigh_words(workload, statement);
  }
  return suggestion && suggestion->gain() > 0 ? suggestion : std::nullopt;
}

}  // namespace

PG_TRICKLE_FUNCTION(advise) {
  catalog::require_usable_store();
  PG(PreventCommandDuringRecovery("advise()"));
  if (PG_ARGISNULL(0) || PG_GETARG_INT32(0) < 0)
    throw pg::Error(ERRCODE_INVALID_PARAMETER_VALUE, "max_rows must be zero or more");
  const auto max_rows = static_cast<size_t>(PG_GETARG_INT32(0));
  const pg::ResultSet result(fcinfo);
  const RecordedWorkload workload;
  std::vector<Suggestion> best;
  for (const LoggedStatement& statement : workload.statements) {
    if (best.size() == max_rows && (best.empty() || statement.seconds_saved() <= best.back().gain())) break;
    if (auto suggestion = consider(workload, statement)) best.push_back(std::move(*suggestion));
    std::ranges::sort(best, std::greater(), &Suggestion::gain);
    if (best.size() > max_rows) best.pop_back();
  }
  for (const auto& [statement, upkeep, bytes, note] : best) {
    const std::string call = format("SELECT pgtrickle.accelerate({});", pg::quote_text(statement.text));
    result.add({pg::text_datum(statement.text), Int64GetDatum(statement.calls),
                Float8GetDatum(std::round(statement.seconds_saved() * 1e3) / 1e3),
                Float8GetDatum(std::round(upkeep * 1e3) / 1e3),
                bytes ? pg::Value(Int64GetDatum(*bytes)) : pg::Value(),
                pg::text_or_null(note.empty() ? call : ""), pg::text_or_null(note)});
  }
  refresh::enforce_cache_budget();
  return 0;
}

}  // namespace pg_trickle::api
