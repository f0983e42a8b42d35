// A fixture for the tests of answering queries: one table, with rows of three tenants.
#pragma once

#include "support/rewrites.hpp"

namespace pg_trickle::test {

inline const std::string kTotals = "SELECT tenant, kind, sum(n) FROM events GROUP BY tenant, kind";

class Rewrites : public DatabaseTest {
 protected:
  Rewrites() = default;
  explicit Rewrites(const Settings& settings) : DatabaseTest(settings) {}

  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(
      SET TimeZone = 'UTC';
      CREATE TABLE events (id int PRIMARY KEY, tenant int, kind text, n int, at timestamptz);
      INSERT INTO events SELECT g, g % 3, 'k' || g % 2, g % 7, timestamptz '2024-01-01' + g * interval '1 hour'
      FROM generate_series(1, 90) g)");
  }

  std::int64_t rewrites(const std::string& table) {
    return number("SELECT rewrites FROM pgtrickle.pg_stat_stream_tables WHERE relid = '" + table +
                  "'::regclass");
  }
};

}  // namespace pg_trickle::test
