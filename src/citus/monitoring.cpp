// The monitoring functions for distributed stream tables. Each asks the nodes about their shards, as the
// calling user and outside the caller's transaction, and puts the answers together.
#include "pg_trickle/api/monitoring/monitoring.hpp"

#include "cluster.hpp"
#include "description.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/pg/lock.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::citus {
namespace {

using catalog::Definition;
using fmt::format;

// The coordinator may have shards itself, and so be one of the nodes that it asks.
bool is_being_asked() { return std::string_view(application_name).starts_with("citus_run_command"); }

std::vector<Definition> watched_distributed_tables() {
  if (!is_installed() || is_being_asked()) return {};
  std::vector<Definition> definitions = distributed_tables();
  std::erase_if(definitions,
                [](const Definition& definition) { return !api::may_see_status(definition.table); });
  return definitions;
}

// WITH queries: `tables`, their `placements`, and the `answers` to `question` of the nodes that have those.
std::string asking_nodes(const std::vector<Definition>& tables, const std::string& question) {
  std::vector<std::string> rows;
  rows.reserve(tables.size());
  for (const Definition& table : tables) {
    rows.push_back(format("({}::oid, {}, {}::oid, {}, '{}', '{}', {})", table.table,
                          pg::quote_text(pg::relation_name(table.table)), table.query_view,
                          pg::quote_text(table.schedule), catalog::mode_name(table.mode),
                          table.progressive ? "progressive" : "atomic", table.suspended));
  }
  return format(
      R"(WITH tables(own_relid, own_name, own_view, own_schedule, own_mode, own_visibility, suspended) AS (VALUES {}),
         placements AS (
           SELECT tables.*, shardid, nodename, nodeport, format('%s:%s', nodename, nodeport) AS node
           FROM tables JOIN pg_dist_shard ON logicalrelid = own_relid JOIN pg_dist_placement USING (shardid)
             JOIN pg_dist_node USING (groupid)
           WHERE noderole = 'primary' AND nodecluster = current_setting('citus.cluster_name')),
         answers AS MATERIALIZED (
           SELECT format('%s:%s', node_name, node_port) AS node, CASE WHEN success THEN result::jsonb END AS answer,
                  CASE WHEN NOT success THEN format('node %s:%s does not answer: %s', node_name, node_port, result) END
                    AS failure
           FROM (SELECT array_agg(nodename) AS names, array_agg(nodeport) AS ports, array_agg({}::text) AS questions
                 FROM (SELECT DISTINCT nodename, nodeport FROM placements) nodes) nodes,
                master_run_on_worker(names, ports, questions, true)))",
      fmt::join(rows, ", "),
      pg::quote_text(format("SELECT coalesce(jsonb_agg(q), '[]') FROM ({}) q", question)));
}

// SQL for the number that ends a shard's name.
std::string number_in(const std::string& name) {
  return format("substring({} FROM '_(\\d{{1,18}})\"?$')::bigint", name);
}

// `each` gives the SQL for a column of the function's result, from its name and type.
std::string column_list(FunctionCallInfo fcinfo,
                        const std::function<std::string(const std::string&, Oid)>& each) {
  TupleDesc result = reinterpret_cast<ReturnSetInfo*>(fcinfo->resultinfo)->setDesc;
  std::vector<std::string> columns(result->natts);
  for (int i = 0; i < result->natts; ++i)
    columns[i] = each(NameStr(TupleDescAttr(result, i)->attname), TupleDescAttr(result, i)->atttypid);
  return fmt::to_string(fmt::join(columns, ", "));
}

// A FROM item with `shard` and the function's columns.
std::string recordset(FunctionCallInfo fcinfo, const std::string& json) {
  const auto declared = [](const std::string& name, Oid type) {
    return name + " " + pg::type_name(type, -1);
  };
  return format("jsonb_to_recordset({}) rows(shard bigint, {})", json, column_list(fcinfo, declared));
}

// As those, with `shards`: each placement, and the function's rows for it. The question adds `shard` to
// these.
std::string asking_shards(FunctionCallInfo fcinfo, const std::vector<Definition>& tables,
                          const std::string& question) {
  return format(R"({}, shards AS (
                     SELECT placements.*, failure, found.* FROM placements JOIN answers USING (node)
                     LEFT JOIN (SELECT node AS found_on, rows.* FROM answers, {}) found
                       ON (found_on, shard) = (node, shardid)))",
                asking_nodes(tables, question), recordset(fcinfo, "answer"));
}

void add_selected(FunctionCallInfo fcinfo, const std::string& sql) {
  const pg::RunAs caller(GetUserId());
  const pg::SpiConnection connection;
  PG(SPI_execute(sql.c_str(), false, 0));
  Tuplestorestate* rows = reinterpret_cast<ReturnSetInfo*>(fcinfo->resultinfo)->setResult;
  for (HeapTuple row : std::span(SPI_tuptable->vals, SPI_tuptable->numvals))
    PG(tuplestore_puttuple(rows, row));
}

// A table is as late and as broken as its worst shard. One that does not answer may be either.
std::string combined(const std::string& column, Oid type) {
  static const std::map<std::string, std::string> kColumns{
      {"relid", "own_relid"},
      {"name", "own_name"},
      {"query_view", "own_view"},
      {"schedule", "own_schedule"},
      {"refresh_mode", "own_mode"},
      {"visibility", "own_visibility"},
      {"status",
       "CASE WHEN bool_or(failure IS NOT NULL OR status = 'ERROR') THEN 'ERROR' WHEN suspended THEN "
       "'SUSPENDED' WHEN bool_and(status IS NOT DISTINCT FROM 'ACTIVE') THEN 'ACTIVE' ELSE 'INITIALIZING' "
       "END"},
      {"is_populated", "bool_and(is_populated IS TRUE)"},
      {"consecutive_errors", "coalesce(max(consecutive_errors), 0)"},
      {"data_timestamp", "CASE WHEN count(data_timestamp) = count(*) THEN min(data_timestamp) END"},
      {"staleness", "CASE WHEN count(staleness) = count(*) THEN max(staleness) END"},
      {"staleness_seconds", "CASE WHEN count(staleness_seconds) = count(*) THEN max(staleness_seconds) END"},
      {"target_lag_seconds", "max(target_lag_seconds)"},
      {"stale_reason",
       "coalesce(min(failure), (array_agg(format('shard %s on %s: %s', shardid, node, "
       "coalesce(stale_reason, 'it has just arrived there, or the node''s log says why it is not kept')) "
       "ORDER BY staleness DESC) FILTER (WHERE stale_reason IS NOT NULL OR shard IS NULL))[1])"},
      {"last_error",
       "coalesce(min(failure), min('shard ' || shardid || ' on ' || node || ': ' || last_error))"},
      {"blocked_by_pid", "NULL"},
      {"next_refresh_at", "min(next_refresh_at)"},
      {"last_refresh_at", "max(last_refresh_at)"},
      {"frozen_where", "NULL"},
      {"rewrite", "false"}};
  const std::string otherwise = format("{}({})", type == BOOLOID ? "bool_and" : "sum", column);
  return format("({})::{}", kColumns.contains(column) ? kColumns.at(column) : otherwise,
                pg::type_name(type, -1));
}

// The rows of `call` for each shard of the table, whose name it finds in `shard_name`.
std::string question_for_shards(Oid table, const std::string& call, const std::string& which = "") {
  const pg::TextRows numbers =
      ask_catalogs(format("SELECT array_agg(shardid) FROM (SELECT shardid FROM pg_dist_shard WHERE "
                          "logicalrelid = '{}'::regclass {}) shards",
                          table, which));
  return format(
      "SELECT shard, rows.* FROM (SELECT name AS shard_name, {0} AS shard FROM pgtrickle.pgt_status() "
      "WHERE {0} = ANY ('{1}') AND {0} IN (SELECT shardid FROM pg_dist_placement JOIN pg_dist_local_group "
      "USING (groupid)) OFFSET 0) shards, pgtrickle.{2} rows",
      number_in("name"), numbers[0][0], call);
}

// For the functions that have no column in which to name a node. Gives the answers as one JSON array.
std::string require_answers(const Definition& table, const std::string& question) {
  require_coordinator(table.table);
  const pg::TextRows rows = ask_catalogs(
      asking_nodes({table}, question) +
      " SELECT (SELECT min(failure) FROM answers), (SELECT coalesce(jsonb_agg(value), '[]') FROM answers, "
      "jsonb_array_elements(answer))");
  if (rows[0][0].empty()) return rows[0][1];
  throw pg::Error(ERRCODE_CONNECTION_FAILURE,
                  format("cannot ask every shard of {}", pg::relation_name(table.table)), rows[0][0]);
}

}  // namespace

void add_rows(FunctionCallInfo fcinfo, Listing listing) {
  static constexpr std::array kFunctions{"pgt_status",         "stream_table_stats",
                                         "stream_table_sizes", "stream_table_bills",
                                         "stream_table_reads", "stream_table_definitions"};
  const std::vector<Definition> tables = watched_distributed_tables();
  if (tables.empty()) return;
  const std::string question =
      format("SELECT {} AS shard, * FROM pgtrickle.{}()",
             number_in(listing == Listing::Status ? "name" : "relid::regclass::text"),
             kFunctions.at(static_cast<size_t>(listing)));
  add_selected(
      fcinfo,
      format("{} SELECT {} FROM shards GROUP BY own_name, own_relid, own_view, own_schedule, own_mode, "
             "own_visibility, suspended ORDER BY own_name",
             asking_shards(fcinfo, tables, question), column_list(fcinfo, combined)));
}

bool give_history(FunctionCallInfo fcinfo, Oid table, int64 limit) {
  const auto definition = find_distributed(table);
  if (!definition) return false;
  const pg::ResultSet result(fcinfo);
  const std::string answers = require_answers(
      *definition, question_for_shards(table, format("get_refresh_history(shard_name, {})", limit)));
  add_selected(fcinfo, format("SELECT {} FROM {} ORDER BY start_time DESC LIMIT {}",
                              column_list(fcinfo, [](const std::string& name, Oid) { return name; }),
                              recordset(fcinfo, pg::quote_text(answers)), std::max<int64>(limit, 0)));
  return true;
}

// One shard stands for all. Its sources get their tables' names, so that the advice can be followed.
bool give_explanation(FunctionCallInfo fcinfo, Oid table) {
  const auto definition = find_distributed(table);
  if (!definition) return false;
  const AttrNumber column = distribution_of(table).value_or(Distribution{}).column;
  const std::string answers = require_answers(
      *definition, question_for_shards(table, "explain_st(shard_name)", "ORDER BY shardid LIMIT 1"));
  const std::string distribution = format("distributed by {}; the rest describes its first shard",
                                          pg::quote_name(PG(get_attname(table, column, false))));
  pg::ResultSet(fcinfo).add({pg::text_datum("distribution"), pg::text_datum(distribution)});
  add_selected(fcinfo, format(R"(SELECT property, CASE property WHEN 'index advice'
                                   THEN regexp_replace(value, '_\d+("? (USING|\())', '\1') ELSE value END FROM {})",
                              recordset(fcinfo, pg::quote_text(answers))));
  return true;
}

bool give_verification(FunctionCallInfo fcinfo, Oid table) {
  const auto definition = find_distributed(table);
  if (!definition) return false;
  if (pg::holds_lock(table, ShareRowExclusiveLock)) {
    throw pg::Error(ERRCODE_ACTIVE_SQL_TRANSACTION,
                    format("cannot verify {} in a transaction that has changed or refreshed it",
                           pg::relation_name(table)),
                    "Each node verifies its shards in a transaction of its own.", "Commit first.");
  }
  const pg::ResultSet result(fcinfo);
  const std::string answers =
      require_answers(*definition, question_for_shards(table, "verify_stream_table(shard_name)"));
  const std::string rows = recordset(fcinfo, pg::quote_text(answers));
  if (!ask_catalogs(format("SELECT shardid FROM pg_dist_shard WHERE logicalrelid = '{}'::regclass EXCEPT "
                           "SELECT shard FROM {}",
                           table, rows))
           .empty()) {
    throw pg::Error(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                    format("a shard of {} has only just arrived on its node", pg::relation_name(table)), "",
                    "Refresh the table first.");
  }
  add_selected(fcinfo, "SELECT sum(missing_rows)::bigint, sum(extra_rows)::bigint FROM " + rows);
  return true;
}

std::map<std::string, NodeFinding> check_nodes() {
  const std::vector<Definition> tables = watched_distributed_tables();
  if (tables.empty()) return {};
  std::map<std::string, NodeFinding> findings{
      {"nodes", {"OK", "every node with a shard of a stream table answers"}}};
  // ERROR sorts before WARN.
  for (const auto& row : ask_catalogs(asking_nodes(tables, "SELECT * FROM pgtrickle.health_check()") + R"(
         SELECT check_name, min(severity), string_agg(format('on node %s, %s', node, detail), '; ' ORDER BY node)
         FROM answers, jsonb_to_recordset(answer) rows(check_name text, severity text, detail text)
         WHERE severity <> 'OK' GROUP BY check_name
         UNION ALL
         SELECT 'nodes', 'ERROR', string_agg(failure, '; ' ORDER BY node) FROM answers HAVING count(failure) > 0)"))
    findings[row[0]] = {row[1], row[2]};
  for (const Definition& table : tables) {
    if (!awaits_distribution(table.table)) continue;
    NodeFinding& finding = findings["error_tables"];
    finding = {"ERROR", format("{} was restored, and is no longer distributed. {} {}",
                               pg::relation_name(table.table), kDistributeAgain, finding.detail)};
  }
  return findings;
}

}  // namespace pg_trickle::citus
