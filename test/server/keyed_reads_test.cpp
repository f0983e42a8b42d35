// A read of an IMMEDIATE table costs what it asks for: its key's changes, and each of them once.
#include "support/immediate.hpp"
#include "support/rows_read.hpp"

namespace pg_trickle::test {
namespace {

class KeyedReads : public ImmediateTest {
 protected:
  static constexpr const char* kUnread =
      "SELECT t.tenant, count(*) AS n FROM comments c JOIN tickets t ON t.id = c.ticket "
      "LEFT JOIN seen s ON s.ticket = t.id WHERE s.upto IS NULL OR c.id > s.upto GROUP BY 1";

  // Tenant N has the tickets whose numbers end in N.
  void create_help_desk() {
    run(R"(CREATE TABLE tickets(id int PRIMARY KEY, tenant int); CREATE INDEX ON tickets(tenant);
           CREATE TABLE comments(id serial, ticket int); CREATE INDEX ON comments(ticket);
           CREATE TABLE seen(ticket int PRIMARY KEY, upto int);
           INSERT INTO tickets SELECT i, i % 100 FROM generate_series(0, 1999) i;
           INSERT INTO comments(ticket) SELECT i % 2000 FROM generate_series(1, 4000) i;
           INSERT INTO seen SELECT i, 2000 FROM generate_series(0, 999) i; ANALYZE)");
  }

  // In a new session, which has no earlier fold to use.
  void expect_read(const std::string& statement, const std::string& how, const std::string& table = "sums",
                   const std::string& query = kSums) {
    Session reader = connect();
    EXPECT_THAT(plan_of(reader, fmt::format(fmt::runtime(statement), table)), HasSubstr(how)) << statement;
    expect_as_view(reader, statement, table, query);
  }

  // Fails the statement if the table differs from its query for the row's group.
  void check_in_triggers(const std::string& table, const std::string& query) {
    run(fmt::format(R"(CREATE OR REPLACE FUNCTION compare() RETURNS trigger LANGUAGE plpgsql AS $$
        DECLARE plan text; BEGIN
          FOR plan IN EXECUTE format('EXPLAIN ANALYZE SELECT * FROM {0} WHERE g = %s', NEW.g) LOOP
            ASSERT plan !~ 'Query Run', plan;
          END LOOP;
          ASSERT ARRAY(SELECT s::text FROM {0} s WHERE g = NEW.g ORDER BY 1) =
                 ARRAY(SELECT q::text FROM ({1}) q WHERE g = NEW.g ORDER BY 1), '{0} is wrong';
          RETURN NEW; END $$;
        CREATE OR REPLACE TRIGGER early BEFORE INSERT OR UPDATE ON src FOR EACH ROW EXECUTE FUNCTION compare();
        CREATE OR REPLACE TRIGGER late AFTER INSERT OR UPDATE ON src FOR EACH ROW EXECUTE FUNCTION compare())",
                    table, query));
  }
};

TEST_F(KeyedReads, FoldOnlyTheChangesOfTheirKeys) {
  run("INSERT INTO src SELECT i, 0, i FROM generate_series(1001, 4000) i;"
      "INSERT INTO src VALUES (201, 1, 1), (202, 2, 1), (203, 2, 1), (204, NULL, 1), (205, 9, 1);"
      "UPDATE src SET g = 3 WHERE id = 4");
  for (const auto& [condition, changes] :
       std::vector<std::pair<std::string, int>>{{"g = 1", 1},
                                                {"2::bigint = g", 2},
                                                {"g = 2.0", 2},
                                                {"g < 1.5::float8 AND g > 0.5", 1},
                                                {"g = 7", 0},
                                                {"g::text = '2'", 2},
                                                {"g IS NOT DISTINCT FROM 2", 2},
                                                {"g = 3", 1},
                                                {"g = 4", 1},
                                                {"g IN (1, 2, 9)", 4},
                                                {"g BETWEEN 1 AND 4", 4},
                                                {"g > 4 OR g IS NULL", 2},
                                                {"g <> 0 AND total > 5", 5},
                                                {"g = (SELECT 2)", 2},
                                                {"g = length(current_setting('bytea_output')) - 2", 1}})
    expect_read("SELECT * FROM {} s WHERE " + condition + " ORDER BY g", folded(changes));
  expect_read("SELECT * FROM {} s WHERE g = 0", by_query("3000 changes are pending"));
  expect_read("SELECT * FROM {} s WHERE g = 1 OR total = 1 ORDER BY g", by_query("3006 changes are pending"));
  expect_read("SELECT (SELECT total FROM {} s WHERE g = k) FROM (VALUES (2), (2)) v(k)", folded(2));
  run("SET plan_cache_mode = force_generic_plan; PREPARE several(int[]) AS SELECT sum(n) FROM sums WHERE g = "
      "ANY($1)");
  EXPECT_THAT(plan_of(db(), "EXECUTE several('{1,9}')"), HasSubstr(folded(2)));
  EXPECT_EQ(value("EXECUTE several('{2}')"), "22");
  EXPECT_EQ(value("EXECUTE several(NULL)"), "");
  run("PREPARE guarded(text) AS SELECT count(*) FROM sums WHERE $1 = 'all' OR g = $1::int");
  EXPECT_THAT(plan_of(db(), "EXECUTE guarded('2')"), HasSubstr(folded(2)));
  EXPECT_EQ(value("EXECUTE guarded('all')"), "7");
}

TEST_F(KeyedReads, TakeTheKeyFromAPolicyAndFromAnExpression) {
  Session tenant = connect_as_new_role("keyed_tenant");
  run("CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TABLE visits(tenant varchar, at timestamptz, mood "
      "mood);"
      "SET TimeZone = 'Asia/Tokyo'");
  create("daily", "SELECT tenant, at::date AS day, mood, count(*) FROM visits GROUP BY 1, 2, 3", "IMMEDIATE");
  run(R"(GRANT SELECT ON daily TO keyed_tenant; ALTER TABLE daily ENABLE ROW LEVEL SECURITY;
         CREATE POLICY own ON daily USING (tenant = current_setting('app.tenant'));
         INSERT INTO visits VALUES ('a', '2027-01-01 20:00Z', 'sad'), ('a', '2027-01-01 10:00Z', 'sad'),
           ('b', '2027-01-01 10:00Z', 'sad'), ('b', '2027-01-01 10:00Z', 'glad'), ('b', '2027-01-01 10:00Z', 'glad'))");
  tenant.run("SET app.tenant = 'a'; SET TimeZone = 'UTC'");
  EXPECT_THAT(plan_of(tenant, "SELECT * FROM daily WHERE day = '2027-01-02'"), HasSubstr(folded(1)));
  EXPECT_EQ(tenant.value("SELECT count FROM daily WHERE day = '2027-01-02'"), "1");
  EXPECT_THAT(plan_of(tenant, "TABLE daily"), HasSubstr(folded(2)));
  tenant.run("BEGIN; DECLARE c CURSOR FOR SELECT sum(count) FROM daily; SET app.tenant = 'b'");
  EXPECT_EQ(tenant.value("FETCH c"), "3");
  Session owner = connect();
  EXPECT_THAT(plan_of(owner, "SELECT * FROM daily WHERE mood = 'glad'"), HasSubstr(folded(2)));
}

TEST_F(KeyedReads, TakeTheKeyFromAPatternOrInAnyLetterCase) {
  run("CREATE EXTENSION citext; CREATE TABLE bills(name varchar(9), alias citext, amount text)");
  const std::string by_name = "SELECT name, sum(amount::int) FROM bills GROUP BY 1";
  const std::string by_alias = "SELECT alias, count(*) FROM bills GROUP BY 1";
  create("by_name", by_name, "IMMEDIATE");
  create("by_alias", by_alias, "IMMEDIATE");
  run("INSERT INTO bills VALUES ('Ada', 'Ada', 1), ('ADA', 'ADA', 2), ('Adam', 'Adam', 3), ('Bob', 'Bob', "
      "'bad')");
  for (const auto& [condition, changes] :
       std::vector<std::pair<std::string, int>>{{"lower(name) = 'ada'", 2},
                                                {"upper(name) IN ('ADAM', 'EVE')", 1},
                                                {"name LIKE 'Ad%'", 2},
                                                {"name ILIKE 'ad_'", 2}})
    expect_read("SELECT * FROM {} s WHERE " + condition + " ORDER BY 1", folded(changes), "by_name", by_name);
  // This one would split a group.
  expect_read("SELECT count FROM {} s WHERE alias::text LIKE 'Ad_'", folded(4), "by_alias",
              by_alias + " OFFSET 0");
}

TEST_F(KeyedReads, FollowTheKeyThroughJoins) {
  create_help_desk();
  const std::string counted =
      "SELECT id, tenant, (SELECT count(*) FROM comments c WHERE c.ticket = t.id) AS n FROM tickets t";
  create("unread", kUnread, "IMMEDIATE");
  create("counted", counted, "IMMEDIATE");
  run("INSERT INTO comments(ticket) SELECT i % 20 * 100 + 5 FROM generate_series(1, 4500) i;"
      "INSERT INTO comments(ticket) VALUES (7), (8), (108)");
  const auto expect_tenant = [&](int tenant, const std::string& how) {
    const std::string read = fmt::format("SELECT * FROM {{}} s WHERE tenant = {} ORDER BY 1", tenant);
    expect_read(read, how, "unread", kUnread);
    expect_read(read, how, "counted", counted);
  };
  expect_tenant(6, folded(0));
  expect_tenant(7, folded(1));
  expect_tenant(5, by_query("4500 changes are pending"));
  EXPECT_LT(rows_read_by(db(), "SELECT * FROM unread WHERE tenant = 6"), 300);
  // The old tenant must lose the comments that the ticket had, and the new one gain them all.
  run("DELETE FROM comments WHERE id = 2008; UPDATE tickets SET tenant = 6 WHERE id = 8");
  expect_tenant(6, folded(3));
  expect_tenant(8, folded(4));
}

TEST_F(KeyedReads, RunTheQueryWhereThatCostsLessThanSortingOutTheChanges) {
  create_help_desk();
  const std::string query =
      "SELECT t.id, tenant, count(*) FROM comments c JOIN tickets t ON t.id = c.ticket GROUP BY 1, 2";
  create("replies", query, "IMMEDIATE");
  run("INSERT INTO comments(ticket) SELECT i % 20 * 100 + 5 FROM generate_series(1, 4500) i");
  const auto plan = [&](const std::string& condition) {
    return plan_of(db(), "SELECT * FROM replies WHERE " + condition);
  };
  run("INSERT INTO tickets VALUES (2000, 100), (2001, 101); INSERT INTO comments(ticket) VALUES (2000), "
      "(2001);"
      "INSERT INTO tickets SELECT i, i FROM generate_series(3000, 3900) i; ANALYZE tickets");
  // The first read makes the estimate.
  EXPECT_THAT(plan("tenant = 100"), HasSubstr(folded(2)));
  EXPECT_THAT(plan("tenant = 101"), HasSubstr(by_query("4503 changes are pending")));
  expect_as_view(db(), "SELECT * FROM {} s WHERE tenant = 101", "replies", query);
  for (const char* cheaper_to_fold :
       {"id = 6", "id = 7", "tenant > 50 AND tenant < 60", "tenant > 60 AND tenant < 70"})
    EXPECT_THAT(plan(cheaper_to_fold), HasSubstr(folded(0)));
}

TEST_F(KeyedReads, FollowTheKeyThroughOneOuterJoinAfterAnother) {
  create_help_desk();
  run("CREATE TABLE tenants AS SELECT generate_series(0, 100) AS id");
  const std::string query =
      "SELECT o.id AS tenant, count(t.id) AS tickets, count(c.id) AS comments FROM tenants o "
      "LEFT JOIN tickets t ON t.tenant = o.id LEFT JOIN comments c ON c.ticket = t.id GROUP BY 1";
  create("usage", query, "IMMEDIATE");
  run("INSERT INTO comments(ticket) SELECT 5 FROM generate_series(1, 200);"
      "INSERT INTO comments(ticket) VALUES (7), (8), (NULL)");
  expect_read("SELECT * FROM {} s WHERE tenant = 7", folded(1), "usage", query);
  expect_read("SELECT * FROM {} s WHERE tenant = 100", folded(0), "usage", query);
  run("UPDATE tickets SET tenant = 100 WHERE id = 8");
  for (const char* read : {"SELECT * FROM {} s WHERE tenant = 8", "SELECT * FROM {} s WHERE tenant = 100"})
    expect_read(read, folded(2), "usage", query);
}

TEST_F(KeyedReads, KeepTheValuesOfOneJoinWhileTheyLookUpTheNext) {
  create_help_desk();
  run("CREATE TABLE likes(comment int)");
  const std::string query =
      "SELECT tenant, count(*) FROM tickets t JOIN comments c ON c.ticket = t.id "
      "JOIN likes l ON l.comment = c.id GROUP BY 1";
  create("liked", query, "IMMEDIATE");
  run("INSERT INTO comments(ticket) SELECT generate_series(1, 100);"
      "INSERT INTO likes SELECT generate_series(3901, 4100)");
  expect_read("SELECT * FROM {} s WHERE tenant = 7", folded(3), "liked", query);
}

TEST_F(KeyedReads, TellTheNullsOfAnOuterJoinOrATotalFromTheKeysOwn) {
  create_help_desk();
  const std::string full =
      "SELECT tenant, count(*) FROM tickets t JOIN comments c ON c.ticket = t.id "
      "FULL JOIN seen s ON s.upto = c.id GROUP BY 1";
  const std::string totals = "SELECT g, count(*) FROM marks GROUP BY ROLLUP (g)";
  run("UPDATE seen SET upto = 4001 + ticket;"
      "CREATE DOMAIN mark AS int NOT NULL; CREATE TABLE marks(g mark)");
  create("unmatched", full, "IMMEDIATE");
  create("totals", totals, "IMMEDIATE");
  run("INSERT INTO comments(ticket) SELECT generate_series(1, 200); INSERT INTO marks VALUES (1), (2)");
  expect_read("SELECT * FROM {} s WHERE tenant IS NULL", folded(200), "unmatched", full);
  expect_read("SELECT * FROM {} s WHERE g = 1", folded(1), "totals", totals);
  expect_read("SELECT * FROM {} s WHERE g IS NULL", folded(2), "totals", totals);
}

TEST_F(KeyedReads, FollowTheKeyIntoAColumnOfAKindredType) {
  run("CREATE DOMAIN label AS text; CREATE DOMAIN number AS int CHECK (VALUE > 0)");
  const std::string sums = "SELECT owner, sum(v::int) FROM items GROUP BY 1";
  const std::string joined = "SELECT id, sum FROM owners JOIN {} s ON s.owner = id";
  const std::string whole = fmt::format(fmt::runtime(joined), "(" + sums + ")");
  // The last is another key, which the first type cannot hold where it is the narrower.
  for (const auto& [key, foreign_key, other] :
       std::vector<std::array<const char*, 3>>{{"bigint", "int", "3"},
                                               {"smallint", "bigint", "5000000002"},
                                               {"number", "bigint", "-5000000000"},
                                               {"int", "number", "3"},
                                               {"varchar(3)", "text", "2000"},
                                               {"label", "varchar(9)", "3"},
                                               {"numeric(5, 2)", "numeric", "2.001"}}) {
    SCOPED_TRACE(fmt::format("{} and {}", key, foreign_key));
    run(
        fmt::format("CREATE TABLE owners(id {} PRIMARY KEY); INSERT INTO owners VALUES ('1'), ('2');"
                    "CREATE TABLE items(owner {}, v text); INSERT INTO items VALUES ('1', 1), ('2', 2)",
                    key, foreign_key));
    create("per_owner", sums, "IMMEDIATE");
    create("joined", whole, "IMMEDIATE");
    create("chained", fmt::format(fmt::runtime(joined), "per_owner"), "IMMEDIATE");
    run(fmt::format("INSERT INTO items VALUES ('1', 'bad'), ('{}', 'bad'), ('2', 5)", other));
    expect_read("SELECT * FROM {} s WHERE id = '2'", folded(1), "joined", whole);
    expect_read("SELECT * FROM {} s WHERE id = '2'", folded(2), "chained", whole);
    run("DROP TABLE owners, items CASCADE");
  }
}

TEST_F(KeyedReads, FollowTheKeyThroughAChain) {
  const std::string above =
      "SELECT s.g AS k, total + v AS more FROM {} s JOIN src ON src.g = s.g AND id < 11";
  const std::string whole = fmt::format(fmt::runtime(above), fmt::format("({})", kSums));
  create("above", fmt::format(fmt::runtime(above), "sums"), "IMMEDIATE");
  run("INSERT INTO src SELECT i, 0, i FROM generate_series(1001, 4000) i; UPDATE src SET v = 0 WHERE id = 1");
  expect_read("SELECT * FROM {} a WHERE k = 2 ORDER BY 2", folded(0), "above", whole);
  expect_read("SELECT * FROM {} a WHERE k = 1 ORDER BY 2", folded(3), "above", whole);
  expect_read("SELECT * FROM {} a WHERE k = 0 ORDER BY 2", by_query("public.sums runs its query"), "above",
              whole);
}

TEST_F(KeyedReads, DropNoChangeThatCanReachThem) {
  run("CREATE TABLE names(g int, name text, price numeric); INSERT INTO names VALUES (1, 'a', 1.0), (2, 'b', "
      "2)");
  const std::vector<std::string> queries{
      "SELECT g AS k, rank() OVER (ORDER BY sum(v)) FROM src GROUP BY g",
      "SELECT g AS k, v FROM src ORDER BY v, id LIMIT 7",
      "SELECT a.g AS k, sum(b.v) FROM src a JOIN src b ON b.id = a.id + 1 GROUP BY 1",
      "SELECT names.g AS k, count(*) FROM src LEFT JOIN names USING (g) GROUP BY 1",
      "SELECT g AS k, count(*) FROM src WHERE v > (SELECT avg(v) FROM src) GROUP BY 1",
      "SELECT g AS k, count(*) FROM src GROUP BY ROLLUP (g)",
      "SELECT g AS k, 0 FROM src UNION SELECT g - 1, 1 FROM names",
      "SELECT max(g) AS k, v % 2 FROM src GROUP BY 2",
      "SELECT scale(price) AS k, count(*) FROM names GROUP BY price"};
  for (size_t i = 0; i < queries.size(); ++i) create(fmt::format("t{}", i), queries[i], "IMMEDIATE");
  run("UPDATE src SET v = -v WHERE g = 2; INSERT INTO src SELECT i, 2, 900 FROM generate_series(101, 140) i;"
      "UPDATE names SET g = 3 WHERE g = 2; INSERT INTO names VALUES (2, 'c', 1.00), (4, 'd', 7)");
  for (size_t i = 0; i < queries.size(); ++i) {
    for (const char* condition : {"k = 1", "k IS NULL"})
      expect_read(fmt::format("SELECT s::text FROM {{}} s WHERE {} ORDER BY 1", condition), "Changes Folded",
                  fmt::format("t{}", i), "(" + queries[i] + ") OFFSET 0");
  }
}

TEST_F(KeyedReads, AreNotFailedByAnotherKeysRow) {
  create_help_desk();
  const std::string own = "SELECT g, sum(1000 / v) FROM src GROUP BY g";
  const std::string joined =
      "SELECT tenant AS g, sum(1000 / c.id) FROM comments c JOIN tickets t ON t.id = ticket GROUP BY 1";
  create("own", own, "IMMEDIATE");
  create("joined", joined, "IMMEDIATE");
  run("INSERT INTO src VALUES (200, 99, 0), (201, 1, 1); INSERT INTO comments VALUES (0, 99), (1, 1)");
  for (const char* level : {"READ COMMITTED", "SERIALIZABLE"}) {
    run(fmt::format("SET default_transaction_isolation = '{}'", level));
    for (const auto& [table, query] : {std::pair("own", own), std::pair("joined", joined)}) {
      for (const char* read : {"SELECT * FROM {} s WHERE g = 1", "SELECT * FROM {} s WHERE g < 3 ORDER BY g",
                               "SELECT k, (SELECT sum FROM {} s WHERE g = k) FROM generate_series(0, 40) k"})
        expect_as_view(db(), read, table, query);
      EXPECT_TRUE(fails(db(), fmt::format("SELECT * FROM {} WHERE g = 99", table), "22012"));
    }
  }
  expect_read("SELECT * FROM {} s WHERE g = 1", folded(1), "own", own);
}

TEST_F(KeyedReads, GiveTheQueryAllOfTheirConditions) {
  run("INSERT INTO src SELECT i, i, i FROM generate_series(101, 5000) i; CREATE INDEX ON src(g); ANALYZE src;"
      "SET default_transaction_isolation = serializable");
  for (const char* condition :
       {"g IN (200, 300)", "g > 4990", "g = 200 OR g BETWEEN 300 AND 305", "g IS NULL"}) {
    const std::string read = fmt::format("SELECT * FROM {{}} s WHERE {} ORDER BY g", condition);
    expect_as_view(db(), read);
    EXPECT_LT(rows_read_by(db(), fmt::format(fmt::runtime(read), "sums")), 100) << condition;
  }
}

TEST_F(KeyedReads, ALoopOverManyKeysSoonFoldsThemAll) {
  run("INSERT INTO src SELECT i, i, i FROM generate_series(101, 600) i");
  const std::string loop =
      "SELECT sum((SELECT total FROM {} s WHERE g = k)) FROM generate_series(101, 600) k";
  const std::string plan = plan_of(db(), fmt::format(fmt::runtime(loop), "sums"));
  // Each key before that adds its one change.
  EXPECT_THAT(plan, testing::ContainsRegex("Changes Folded: 50[1-9]\n"));
  expect_as_view(db(), loop);
}

TEST_F(KeyedReads, FoldInTheTriggersOfEveryWrite) {
  const std::vector<std::pair<std::string, std::string>> tables{
      {"sums", kSums},
      {"extremes", "SELECT g, min(v), count(DISTINCT v % 3) FROM src GROUP BY g"},
      {"copies", "SELECT g, v % 2 AS odd FROM src"},
      {"running", "SELECT g, id, sum(v) OVER (PARTITION BY g ORDER BY id) FROM src"},
      {"lonely",
       "SELECT g, id FROM src a WHERE NOT EXISTS (SELECT FROM src b WHERE b.g = a.g AND b.v = a.v + 1)"},
      {"chained", "SELECT g, total + n AS mixed FROM sums"}};
  for (const auto& [table, query] : tables) {
    if (table != "sums") create(table, query, "IMMEDIATE");
    check_in_triggers(table, table == "chained" ? "SELECT g, sum(v) + count(*) FROM src GROUP BY g" : query);
    run("BEGIN; INSERT INTO src SELECT i, i % 2, i % 4 FROM generate_series(201, 206) i;"
        "SAVEPOINT s; UPDATE src SET v = -id, g = 1 - g WHERE id IN (1, 5, 201, 202); ROLLBACK TO s;"
        "INSERT INTO src VALUES (6, 1, -9), (203, 1, 2), (207, 1, 3) ON CONFLICT (id) DO UPDATE SET v = "
        "excluded.v");
    db().copy_in("COPY src FROM STDIN", "300\t1\t1\n301\t1\t1\n");
    run("COMMIT; UPDATE src SET v = v + 1 WHERE id IN (6, 300, 301); DELETE FROM src WHERE id > 200");
  }
}

TEST_F(KeyedReads, RunTheQueryWhereARowIsSeenBeforeItIsRecorded) {
  run(R"(CREATE FUNCTION is_right() RETURNS bool LANGUAGE plpgsql AS $$ BEGIN
           ASSERT (SELECT n FROM sums WHERE g = 1) = (SELECT count(*) FROM src WHERE g = 1); RETURN true; END $$;
         CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM is_right(); RETURN NEW; END';
         CREATE TRIGGER a_look AFTER INSERT ON src FOR EACH ROW EXECUTE FUNCTION look();
         ALTER TABLE src ENABLE ALWAYS TRIGGER a_look; SELECT is_right())");
  int next = 200;
  for (const char* setup :
       {"SET pg_trickle.capture_shortcut = off", "SET session_replication_role = replica",
        "CREATE TRIGGER a_when AFTER INSERT ON src FOR EACH ROW WHEN (is_right()) EXECUTE FUNCTION look()"}) {
    run(fmt::format("RESET ALL; {}; SELECT is_right()", setup));
    db().copy_in("COPY src FROM STDIN", fmt::format("{}\t1\t1\n{}\t1\t1\n", next, next + 1));
    run(fmt::format("INSERT INTO src VALUES ({}, 1, 1), ({}, 1, 1)", next + 2, next + 3));
    next += 4;
  }
  EXPECT_TRUE(sums_read(folded(12)));
  run("CREATE TABLE parted(id int PRIMARY KEY, v int) PARTITION BY LIST (id);"
      "CREATE TABLE part PARTITION OF parted DEFAULT; INSERT INTO parted VALUES (1, 1), (2, 1)");
  create("total", "SELECT sum(v) FROM parted", "IMMEDIATE");
  run(R"(CREATE FUNCTION look_again() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           ASSERT (TABLE total) = (SELECT sum(v) FROM parted); RETURN NEW; END $$;
         CREATE TRIGGER a_look AFTER UPDATE ON parted FOR EACH ROW EXECUTE FUNCTION look_again())");
  run("INSERT INTO parted VALUES (1, 1), (2, 1) ON CONFLICT (id) DO UPDATE SET v = 9");
}

TEST_F(KeyedReads, AQuotaCostsTheSameForEachRow) {
  // A delta looks the price up for each change that it folds, so the rows read tell how often that is.
  run(R"(CREATE TABLE prices(id int PRIMARY KEY, price int); INSERT INTO prices SELECT i, 1 FROM generate_series(1, 30000) i;
         CREATE TABLE usage(tenant int, item int); INSERT INTO usage SELECT i % 2, i FROM generate_series(1, 30000) i; ANALYZE)");
  create("spent", "SELECT tenant, sum(price) FROM usage JOIN prices ON id = item GROUP BY tenant",
         "IMMEDIATE");
  run(R"(CREATE FUNCTION quota() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           IF (SELECT sum FROM spent WHERE tenant = NEW.tenant) > 15620 THEN RAISE 'over quota'; END IF; RETURN NEW; END $$;
         CREATE TRIGGER early BEFORE INSERT ON usage FOR EACH ROW EXECUTE FUNCTION quota();
         CREATE TRIGGER late AFTER INSERT ON usage FOR EACH ROW EXECUTE FUNCTION quota())");
  const auto few = rows_read_by(db(), "INSERT INTO usage SELECT 1, i FROM generate_series(1, 20) i");
  EXPECT_LT(few, 1000);
  EXPECT_LT(rows_read_by(db(), "INSERT INTO usage SELECT 1, i FROM generate_series(1, 400) i"), 25 * few);
  EXPECT_LT(
      rows_read_by(db(), "DO 'BEGIN FOR i IN 1..200 LOOP INSERT INTO usage VALUES (1, i); END LOOP; END'"),
      20 * few);
  EXPECT_TRUE(fails(db(), "INSERT INTO usage VALUES (1, 1)", "P0001", "over quota"));
  // Nor do other sessions' commits make it start over.
  Session other = connect();
  run("INSERT INTO usage SELECT 0, i FROM generate_series(1, 200) i");
  other.run("INSERT INTO usage VALUES (0, 1)");
  EXPECT_LT(rows_read_by(db(), "SELECT * FROM spent WHERE tenant = 0"), 100);
  EXPECT_EQ(value("SELECT sum FROM spent WHERE tenant = 0"), "15201");
}

TEST_F(KeyedReads, LookAtNoBufferUnlessASourceWasWritten) {
  run("CREATE TABLE elsewhere(n int)");
  create("others", "TABLE elsewhere", "IMMEDIATE");
  Session other = connect();
  Session slow = connect();
  slow.run("BEGIN; INSERT INTO src VALUES (200, 1, 1)");
  // Maintenance, too, can make a read look again.
  EXPECT_TRUE(eventually([&] {
    run("TABLE sums");
    other.run("INSERT INTO elsewhere VALUES (1)");
    const auto rows = rows_read_by(db(), "SELECT * FROM sums WHERE g = 1");
    return AssertionResult(rows == 5) << rows << " rows were read";
  }));
  slow.run("COMMIT");
  EXPECT_TRUE(sums_read(folded(1)));
  run("BEGIN; INSERT INTO src VALUES (201, 1, 1); TABLE sums; ROLLBACK");
  EXPECT_TRUE(sums_read(folded(1)));
  other.run(refresh_call("sums"));
  EXPECT_TRUE(sums_read(folded(0)));
  other.run("ALTER TABLE src DISABLE TRIGGER ALL; DELETE FROM src WHERE id = 1");
  EXPECT_TRUE(sums_read(by_query("it awaits a rebuild")));
}

}  // namespace
}  // namespace pg_trickle::test
