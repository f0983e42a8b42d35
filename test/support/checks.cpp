#include "support/checks.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <thread>

namespace pg_trickle::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionSuccess;

AssertionResult attempt(const std::function<AssertionResult()>& condition) {
  try {
    return condition();
  } catch (const SqlError& error) {
    return AssertionFailure() << error.what();
  }
}

}  // namespace

AssertionResult eventually(const std::function<AssertionResult()>& condition, std::chrono::seconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (true) {
    AssertionResult result = attempt(condition);
    if (result || std::chrono::steady_clock::now() > deadline) return result;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

void wait_until(Session& session, const std::string& sql, std::chrono::seconds patience) {
  const auto result = eventually([&] { return AssertionResult(session.run(sql) == Rows{"t"}); }, patience);
  if (!result) throw std::runtime_error(fmt::format("timed out waiting for: {}\n{}", sql, result.message()));
}

void wait_until_blocked(Session& observer, const Session& blocked) {
  wait_until(observer, fmt::format("SELECT pg_blocking_pids({}) <> '{{}}'", blocked.pid()));
}

AssertionResult equals_query(Session& session, const std::string& table, const std::string& query) {
  const Rows differences = session.run(fmt::format(R"(
      SELECT CASE WHEN sum(weight) > 0 THEN 'extra ' ELSE 'missing ' END || abs(sum(weight)) || ' x ' || image
      FROM (SELECT ROW(stored.*)::text COLLATE "C" AS image, 1 AS weight FROM {} stored
            UNION ALL
            SELECT ROW(computed.*)::text COLLATE "C", -1 FROM ({}
            ) computed) both_sides
      GROUP BY image HAVING sum(weight) <> 0 ORDER BY image LIMIT 10)",
                                                   table, query));
  if (differences.empty()) return AssertionSuccess();
  return AssertionFailure() << fmt::format("{} differs from {}\n{}", table, query,
                                           fmt::join(differences, "\n"));
}

std::string last_action(Session& session, const std::string& table) {
  return session.value(
      fmt::format("SELECT action FROM pgtrickle.get_refresh_history({}, 1)", literal(table)));
}

AssertionResult fails(Session& session, const std::string& sql, const std::string& sqlstate,
                      const std::string& fragment) {
  session.send(sql);
  return finish_fails(session, sqlstate, fragment);
}

AssertionResult finish_fails(Session& session, const std::string& sqlstate, const std::string& fragment) {
  try {
    session.finish();
  } catch (const SqlError& error) {
    const bool internal = error.sqlstate.starts_with("XX") || error.sqlstate.starts_with("08");
    const bool expected = sqlstate.empty() ? !internal : error.sqlstate.starts_with(sqlstate);
    if (expected && error.text.find(fragment) != std::string::npos) return AssertionSuccess();
    return AssertionFailure() << "it failed in another way: " << error.what();
  }
  return AssertionFailure() << "it succeeded";
}

}  // namespace pg_trickle::test
