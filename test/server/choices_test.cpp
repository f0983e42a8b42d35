// Where SQL leaves a choice, a row is never taken back by choosing again.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

// The condition holds for a job by one choice among its entries, and not by the other.
struct Choice {
  const char* name;
  const char* rest;
};

constexpr std::array kChoices{
    Choice{"Limit", "WHERE (SELECT word FROM entry WHERE job = id ORDER BY at DESC LIMIT 1) = 'a'"},
    Choice{"Offset", "WHERE (SELECT word FROM entry WHERE job = id ORDER BY at OFFSET 1) = 'b'"},
    Choice{"OffsetWithTies",
           "WHERE 'b' IN (SELECT word FROM entry WHERE job = id ORDER BY at OFFSET 1 FETCH FIRST ROW WITH "
           "TIES)"},
    Choice{"Lateral", ", LATERAL (SELECT word FROM entry WHERE job = id LIMIT 1) e WHERE word = 'a'"},
    Choice{"AsOf",
           "WHERE (SELECT word FROM entry WHERE job = id AND at <= id ORDER BY at DESC LIMIT 1) = 'a'"},
    Choice{"DistinctOn", "WHERE (SELECT DISTINCT ON (at) word FROM entry WHERE job = id) = 'a'"},
    Choice{"RowNumber",
           ", LATERAL (SELECT word, row_number() OVER (ORDER BY at) r FROM entry WHERE job = id) e WHERE "
           "(word, r) = ('a', 1)"},
    Choice{"List", "WHERE (SELECT string_agg(word, '') FROM entry WHERE job = id) = 'ab'"},
    Choice{"PartlyOrderedList",
           "WHERE (SELECT json_agg(word ORDER BY at)->>0 FROM entry WHERE job = id) = 'a'"},
    Choice{"Array", "WHERE ARRAY(SELECT word FROM entry WHERE job = id) = '{a,b}'"},
    Choice{"UncorrelatedArray", "WHERE (ARRAY(SELECT word FROM entry))[id] = 'a'"},
    Choice{"Extreme", "WHERE (SELECT max(n)::text FROM entry WHERE job = id) = '1.00'"},
    Choice{"GroupKey", "WHERE (SELECT n::text FROM entry WHERE job >= id GROUP BY n) = '1.0'"},
    Choice{"DistinctValue", "WHERE (SELECT sum(DISTINCT n)::text FROM entry WHERE job >= id) = '1.0'"},
    Choice{"Function", "WHERE first_word(id) = 'a'"},
    Choice{"Nested", "WHERE EXISTS (SELECT FROM (VALUES (1)) v(k) WHERE k = id AND first_word(k) = 'a')"},
    Choice{"TiedToAChoice",
           ", LATERAL (SELECT word AS w FROM entry WHERE job = id LIMIT 1) e WHERE EXISTS (SELECT FROM entry "
           "WHERE word > w)"},
};

class Choices : public DatabaseTest {
 protected:
  void SetUp() override {
    DatabaseTest::SetUp();
    run(R"(CREATE TABLE keyed(id int PRIMARY KEY, v int); CREATE TABLE keyless(id int, v int);
           INSERT INTO keyed VALUES (1, 0); INSERT INTO keyless VALUES (1, 0);
           CREATE TABLE entry(job int, word text, at int, n numeric, unread bool);
           INSERT INTO entry VALUES (1, 'a', 1, 1.0), (1, 'b', 1, 1.00);
           CREATE FUNCTION first_word(k int) RETURNS text STABLE LANGUAGE sql AS 'SELECT word FROM entry WHERE job = k')");
  }

  // Puts the entries in the other order, with no change to capture.
  void move_first_entry() {
    run("UPDATE entry SET unread = true WHERE ctid = (SELECT min(ctid) FROM entry)");
  }
};

TEST_F(Choices, ADeletedRowGoesWhateverWasChosenForIt) {
  const auto for_each_table = [](const auto& visit) {
    for (const char* jobs : {"keyed", "keyless"}) {
      for (const Choice& choice : kChoices)
        visit(fmt::format("{}_{}", jobs, choice.name),
              fmt::format("SELECT id, v FROM {} {}", jobs, choice.rest));
    }
  };
  for_each_table([&](const std::string& name, const std::string& query) { create(name, query); });
  move_first_entry();
  run("UPDATE keyed SET v = 1; UPDATE keyless SET v = 1");
  for_each_table([&](const std::string& name, const std::string&) {
    refresh(name);
    EXPECT_EQ(last_action(db(), name), "DIFFERENTIAL") << name;
    EXPECT_EQ(value("SELECT count(*) <= 1 AND bool_and(v = 1) IS NOT FALSE FROM " + name), "t") << name;
  });
  move_first_entry();
  run("DELETE FROM keyed; DELETE FROM keyless");
  for_each_table([&](const std::string& name, const std::string&) { EXPECT_TRUE(refreshes(name)) << name; });
}

TEST_F(Choices, AReadOfAnImmediateTableDoesNotChooseAgain) {
  for (const std::string jobs : {"keyed", "keyless"})
    create(jobs + "_st", fmt::format("SELECT id FROM {} WHERE first_word(id) = 'a'", jobs), "IMMEDIATE");
  move_first_entry();
  run("BEGIN; DELETE FROM keyed; DELETE FROM keyless");
  EXPECT_EQ(number("SELECT count(*) FROM (TABLE keyed_st UNION ALL TABLE keyless_st) rows"), 0);
  run("ROLLBACK");
}

TEST_F(Choices, ADocumentIsReplacedAfterItsPartsHaveMoved) {
  create("st", "SELECT id, v, (SELECT json_agg(word) FROM entry WHERE job = id) FROM keyed");
  move_first_entry();
  run("UPDATE keyed SET v = 1");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(Choices, LosingTheKeyLosesTheChoicesMadeUnderIt) {
  move_first_entry();
  create("st", "SELECT id FROM keyed WHERE first_word(id) = 'b'");
  ASSERT_EQ(number("SELECT count(*) FROM st"), 1);
  run("ALTER TABLE keyed DROP CONSTRAINT keyed_pkey; DELETE FROM keyed");
  EXPECT_TRUE(refreshes("st", "REINITIALIZE"));
}

TEST_F(Choices, TheElementsOfAnArrayKeepTheirOrder) {
  create("st", R"(SELECT id, ARRAY(SELECT x + v FROM unnest(ARRAY[3, id, 2]) x),
                    (SELECT string_agg(x || current_date, '') FROM unnest(ARRAY[3, id, 2]::text[]) x) FROM keyless)");
  run("INSERT INTO keyless VALUES (7, 1)");
  EXPECT_TRUE(refreshes("st"));
}

TEST_F(Choices, TiesAreNotReadWhereThereIsAKey) {
  run(R"(INSERT INTO entry SELECT 1, g, 1 FROM generate_series(1, 5000) g; CREATE INDEX ON entry(job, at); ANALYZE entry)");
  create("st", "SELECT id, v, (SELECT word FROM entry WHERE job = id ORDER BY at LIMIT 1) FROM keyed");
  const std::string read =
      "SELECT pg_stat_get_xact_tuples_returned('entry'::regclass) + "
      "pg_stat_get_xact_tuples_returned('entry_job_at_idx'::regclass)";
  run("UPDATE keyed SET v = 1");
  run("BEGIN");
  const auto before = number(read);
  refresh("st");
  EXPECT_LT(number(read) - before, 10);
  run("COMMIT");
  EXPECT_EQ(last_action(db(), "st"), "DIFFERENTIAL");
  EXPECT_EQ(number("SELECT sum(v) FROM st"), 1);
}

}  // namespace
}  // namespace pg_trickle::test
