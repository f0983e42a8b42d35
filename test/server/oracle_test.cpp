// Every other test trusts equals_query, so it must be seen to fail.
#include "support/database.hpp"

namespace pg_trickle::test {
namespace {

using Oracle = DatabaseTest;

TEST_F(Oracle, ComparesBagsOfTextImages) {
  run("CREATE TABLE stored(n numeric); INSERT INTO stored VALUES (1.0), (1.0), (NULL)");
  EXPECT_TRUE(equals_query(db(), "stored", "VALUES (NULL), (1.0), (1.0)"));
  EXPECT_FALSE(equals_query(db(), "stored", "VALUES (NULL), (1.0)"));
  EXPECT_FALSE(equals_query(db(), "stored", "VALUES (NULL), (1.0), (1.00)"));
  EXPECT_FALSE(equals_query(db(), "stored", "VALUES (NULL), (NULL), (1.0), (1.0)"));
}

}  // namespace
}  // namespace pg_trickle::test
