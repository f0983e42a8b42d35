#include "pg_trickle/delta/derivative.hpp"
#include "planning.hpp"

namespace pg_trickle::delta {
namespace {

using testing::ElementsAre;

class Joins : public Planning {
 protected:
  size_t terms_of_join(int width) {
    Rel join = source();
    for (int i = 1; i < width; ++i) join = make(Join{}, {join, source()});
    const Plan result = planned(join, list_of(join->columns));
    Builder builder(result, result.stages[0], result.stages[0].inputs);
    return derivative(builder, result.stages[0].body).size();
  }
};

TEST_F(Planning, OnlyTheColumnsThatAreReadAreCaptured) {
  const Plan result = planned(source(), {1});
  EXPECT_THAT(result.captured.at(0), ElementsAre(2));
  EXPECT_EQ(result.stages.at(0).identity.kind, Locator::RowHash);
}

TEST_F(Planning, AJoinOnAKeyKeepsTheOtherSidesKey) {
  const Rel left = source();
  const Rel join = filter(make(Join{}, {left, source()}), {{"c1 = c2", {1, 2}, {}, {{1, 2}}}});
  const Plan result = planned(join, {0, 2, 3});
  ASSERT_EQ(result.stages.size(), 1);
  EXPECT_EQ(result.stages[0].identity.kind, Locator::Columns);
  EXPECT_THAT(result.stages[0].identity.columns, ElementsAre(0));
}

TEST_F(Planning, HelperStateStaysOutOfTheStreamTable) {
  const Rel rows = source();
  const ColumnId total = integer();
  const Plan result =
      planned(make(Aggregate{{1}, {{total, {"sum(c0)", {0}}, AggregateCall::Sum, {0}}}}, {rows}), {1, total});
  ASSERT_EQ(result.stages.size(), 2);
  EXPECT_EQ(result.stages[0].rule.traits().name, "accumulate");
  EXPECT_GT(result.stages[0].columns.size(), 2);
  EXPECT_THAT(result.stages[1].columns, ElementsAre(1, total));
}

TEST_F(Planning, AVolatileColumnRecomputesOnlyItsOwnStage) {
  const Rel groups = make(Aggregate{{1}, {}}, {source()});
  const ColumnId noise = integer();
  const Plan result = planned(make(Map{{{noise, {"random()", {}, {"random()"}}}}}, {groups}), {1, noise});
  ASSERT_EQ(result.stages.size(), 2);
  EXPECT_EQ(result.stages[0].rule.traits().name, "accumulate");
  EXPECT_EQ(result.stages[1].rule.traits().name, "recompute");
}

TEST_F(Joins, ANarrowJoinHasATermForEachSubset) { EXPECT_EQ(terms_of_join(3), 7); }

TEST_F(Joins, AWideJoinIsSummedAfterEachInput) { EXPECT_EQ(terms_of_join(20), 3); }

}  // namespace
}  // namespace pg_trickle::delta
