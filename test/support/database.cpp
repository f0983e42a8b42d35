#include "support/database.hpp"

#include <algorithm>
#include <iostream>

namespace pg_trickle::test {

void DatabaseTest::SetUp() {
  static int databases = 0;
  // After a test that crashed a backend, the server is still recovering.
  ASSERT_TRUE(eventually([&] { return AssertionResult(cluster().connect().is_true("SELECT true")); }));
  log_start_ = cluster().log().size();
  database_ = fmt::format("test_{}", ++databases);
  cluster().connect().run("CREATE DATABASE " + database_ + " TEMPLATE template0");
  reconnect();
  run("CREATE EXTENSION pg_trickle");
}

void DatabaseTest::TearDown() {
  constexpr std::size_t kLogBytesShown = 3000;
  session_.reset();
  const std::string log = cluster().log().substr(log_start_);
  EXPECT_THAT(log, Not(testing::ContainsRegex("terminated by signal (6|11)")));
  EXPECT_EQ(log.find("generated faulty SQL") != std::string::npos, expects_faulty_sql_);
  if (HasFailure())
    std::cout << "Server log:\n" << log.substr(log.size() - std::min(log.size(), kLogBytesShown));
  if (own_cluster_) return;

  if (changed_settings_) cluster().reset_settings();
  Session admin = cluster().connect();
  admin.run("DROP DATABASE IF EXISTS " + database_ + " WITH (FORCE)");
  for (const std::string& role : roles_) admin.run("DROP ROLE IF EXISTS " + role);
}

Session DatabaseTest::connect_as_new_role(const std::string& role) {
  run(fmt::format("CREATE ROLE {0} LOGIN; GRANT CREATE ON SCHEMA public TO {0}", role));
  roles_.push_back(role);
  return connect(role);
}

void DatabaseTest::set(const std::string& name, const std::string& value) {
  changed_settings_ = true;
  cluster().set(name, value);
}

void DatabaseTest::create(const std::string& name, const std::string& query, const std::string& mode,
                          const std::string& schedule) {
  run(create_call(name, query, mode, schedule));
  remember(name, query);
}

AssertionResult DatabaseTest::becomes_right(const std::string& name) {
  return eventually([&] { return is_right(name); });
}

AssertionResult DatabaseTest::refreshes(const std::string& name, const std::string& action) {
  refresh(name);
  if (AssertionResult right = is_right(name); !right || action.empty()) return right;
  if (last_action(db(), name) == action) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << name << " is right, but not by " << action << ": "
         << value(fmt::format("SELECT action, refresh_reason FROM pgtrickle.get_refresh_history({}, 1)",
                              literal(name)));
}

std::string DatabaseTest::create_call(const std::string& name, const std::string& query,
                                      const std::string& mode, const std::string& schedule) {
  return fmt::format("SELECT pgtrickle.create_stream_table({}, {}, schedule => {}, refresh_mode => {})",
                     literal(name), literal(query), literal(schedule), literal(mode));
}

std::string DatabaseTest::refresh_call(const std::string& name) {
  return fmt::format("SELECT pgtrickle.refresh_stream_table({})", literal(name));
}

void DatabaseTest::take_advice(const std::string& name) {
  const std::string advice =
      fmt::format("SELECT value FROM pgtrickle.explain_st('{}') WHERE property = 'index advice'", name);
  for (const std::string& statement : run(advice)) run(statement);
  EXPECT_EQ(run(advice), Rows{});
}

}  // namespace pg_trickle::test
