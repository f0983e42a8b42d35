// The fixture of the server tests: a new database with the extension, and a superuser's session in it.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <map>
#include <optional>

#include "support/checks.hpp"
#include "support/cluster.hpp"
#include "support/process.hpp"

namespace pg_trickle::test {

using testing::HasSubstr;
using testing::Not;

class DatabaseTest : public testing::Test {
 protected:
  // On the shared cluster.
  DatabaseTest() = default;
  // On a cluster of its own, which the test may stop and crash.
  explicit DatabaseTest(const Settings& settings) : own_cluster_(Cluster::create(settings)) {}

  void SetUp() override;
  void TearDown() override;

  Cluster& cluster() { return own_cluster_ ? *own_cluster_ : Cluster::shared(); }
  [[nodiscard]] const std::string& database() const { return database_; }
  std::string conninfo() { return cluster().conninfo(database_); }
  Session& db() { return *session_; }
  Session connect(const std::string& user = "postgres") { return cluster().connect(database_, user); }
  // Replaces db(), as after a restart.
  void reconnect() { session_ = connect(); }
  // Makes an ordinary role that may create objects in schema public, and connects as it.
  Session connect_as_new_role(const std::string& role);
  // Changes a server setting until the test ends.
  void set(const std::string& name, const std::string& value);

  // Any other test fails if a refresh had to recompute for an error in our own SQL.
  void expect_faulty_sql() { expects_faulty_sql_ = true; }

  Rows run(const std::string& sql) { return db().run(sql); }
  std::string value(const std::string& sql) { return db().value(sql); }
  std::int64_t number(const std::string& sql) { return db().number(sql); }
  bool has_icu() { return number("SELECT count(*) FROM pg_collation WHERE collname = 'und-x-icu'") > 0; }

  // Creates a stream table, and remembers its query for the checks below.
  void create(const std::string& name, const std::string& query, const std::string& mode = "DIFFERENTIAL",
              const std::string& schedule = "manual");
  // For a table made in another way, or whose query must now be spelled differently.
  void remember(const std::string& name, const std::string& query) { queries_[name] = query; }
  void refresh(const std::string& name) { run(refresh_call(name)); }

  // Creates the indexes that are advised for it.
  void take_advice(const std::string& name);

  // The table equals its query, without a refresh.
  AssertionResult is_right(const std::string& name) { return equals_query(db(), name, queries_.at(name)); }
  // The scheduler makes it so.
  AssertionResult becomes_right(const std::string& name);
  // A refresh makes it so, by the given action, or by any if that is empty.
  AssertionResult refreshes(const std::string& name, const std::string& action = "DIFFERENTIAL");

  static std::string create_call(const std::string& name, const std::string& query,
                                 const std::string& mode = "DIFFERENTIAL",
                                 const std::string& schedule = "manual");
  static std::string refresh_call(const std::string& name);

 private:
  std::unique_ptr<Cluster> own_cluster_;
  std::string database_;
  std::optional<Session> session_;
  std::map<std::string, std::string> queries_;
  std::vector<std::string> roles_;
  std::size_t log_start_ = 0;
  bool changed_settings_ = false;
  bool expects_faulty_sql_ = false;
};

class OwnClusterTest : public DatabaseTest {
 protected:
  OwnClusterTest() : DatabaseTest(Settings{}) {}
};

}  // namespace pg_trickle::test
