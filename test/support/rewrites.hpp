// Assertions that a query gives the same with and without stream tables, and about which of them it read.
#pragma once

#include "support/database.hpp"

namespace pg_trickle::test {

// Creates a table that may answer queries.
inline std::string offer_call(const std::string& name, const std::string& query) {
  return fmt::format("SELECT pgtrickle.create_stream_table('{}', {}, 'manual', 'IMMEDIATE', rewrite => true)",
                     name, literal(query));
}

// The plan that ran. It names a stream table only if that served.
inline std::string executed_plan(Session& session, const std::string& query) {
  return fmt::to_string(fmt::join(session.run("EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF) " + query), "\n"));
}

inline bool reads_table(const std::string& plan, const std::string& table) {
  const std::string scan = "(Current Rows) on " + table;
  return plan.find(table.empty() ? scan : scan + " ") != std::string::npos;
}

// With `table` empty, from no stream table. The rows' order counts if the query's last words are an ORDER BY.
// It leaves pg_trickle.rewrite at always.
inline AssertionResult is_answered(Session& session, const std::string& query, const std::string& table) {
  const size_t order = query.rfind("ORDER BY");
  const auto rows_under = [&](const std::string& setting) {
    session.run("SET pg_trickle.rewrite = " + setting);
    Rows rows = session.run(query);
    if (order == std::string::npos || query.find(')', order) != std::string::npos) std::ranges::sort(rows);
    return rows;
  };
  const Rows expected = rows_under("off");
  const Rows found = rows_under("always");
  const std::string plan = executed_plan(session, query);
  if (found == expected && reads_table(plan, table) == !table.empty()) return testing::AssertionSuccess();
  const Rows reasons = query.starts_with("EXECUTE")
                           ? Rows{}
                           : session.run("SELECT * FROM pgtrickle.explain_rewrite(" + literal(query) + ")");
  return testing::AssertionFailure() << fmt::format("{}\nexpected {}\nfound    {}\n{}\n{}", query,
                                                    fmt::join(expected, " "), fmt::join(found, " "), plan,
                                                    fmt::join(reasons, "\n"));
}

// One of that table's rows in explain_rewrite.
inline std::string verdict_on(Session& session, const std::string& query, const std::string& table) {
  return session.value(
      fmt::format("SELECT CASE WHEN used THEN 'used' ELSE reason END FROM pgtrickle.explain_rewrite({}) "
                  "WHERE stream_table = 'public.{}'",
                  literal(query), table));
}

}  // namespace pg_trickle::test
