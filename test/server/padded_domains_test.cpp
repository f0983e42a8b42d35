// NULLs that an outer join has put in a domain which forbids them come back from a dump.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

using PaddedDomains = DatabaseTest;

TEST_F(PaddedDomains, AreRestoredWithTheFrozenRows) {
  run(R"(CREATE DOMAIN label AS varchar(9) NOT NULL; CREATE DOMAIN rank AS int CHECK (VALUE IS NOT NULL AND VALUE > 0);
         CREATE TABLE sale(day int, shop int); CREATE TABLE shop(id int, name label, place rank);
         INSERT INTO sale VALUES (1, 1), (1, 2), (9, 2); INSERT INTO shop VALUES (1, 'one', 1))");
  run(R"(SELECT pgtrickle.create_stream_table('st', 'SELECT day, name, place, avg(shop) FROM sale LEFT JOIN shop ON id = shop
                                                     GROUP BY 1, 2, 3', 'manual', frozen_where => 'day < 5');
         DELETE FROM sale WHERE day = 1)");
  const std::string rows = "TABLE st ORDER BY day, name";
  const Rows before = run(rows);
  ASSERT_EQ(before.size(), 3);
  const auto expect_restored = [&](const std::string& options, const std::string& query,
                                   const Rows& expected) {
    SCOPED_TRACE(options);
    const std::string copy = database() + "_copy";
    run("CREATE DATABASE " + copy);
    EXPECT_NO_THROW(shell(fmt::format("pg_dump {} '{}' | psql --no-psqlrc --set=ON_ERROR_STOP=1 '{}'",
                                      options, conninfo(), cluster().conninfo(copy))));
    {
      Session restored = cluster().connect(copy, "postgres");
      EXPECT_EQ(restored.run(query), expected);
      restored.run(refresh_call("st"));
      EXPECT_EQ(restored.run(rows), before);
    }
    run("DROP DATABASE " + copy + " WITH (FORCE)");
  };
  for (const char* options : {"--column-inserts", "--rows-per-insert=9"})
    expect_restored(options, rows, before);
  create("lists", "SELECT array_agg(name) FROM sale LEFT JOIN shop ON id = shop");
  expect_restored("", "TABLE lists", {"{NULL}"});

  run("SET row_security = off");
  EXPECT_TRUE(fails(db(), "INSERT INTO shop VALUES (2, NULL, 1)", "23502"));
  EXPECT_TRUE(fails(db(), "INSERT INTO st VALUES (2, NULL, -1, 1)", "23514"));
  EXPECT_THROW(db().copy_in("COPY shop FROM STDIN", "2\t\\N\t1\n"), SqlError);
  EXPECT_THROW(db().copy_in("COPY st FROM STDIN", "2\t\\N\t-1\t1\n"), SqlError);
}

}  // namespace
}  // namespace pg_trickle::test
