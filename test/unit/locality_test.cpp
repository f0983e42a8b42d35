#include "pg_trickle/delta/locality.hpp"

#include "planning.hpp"

namespace pg_trickle::delta {
namespace {

using testing::HasSubstr;

class Shards : public Planning {
 protected:
  struct Table {
    Rel rows;
    ColumnId tenant;
    ColumnId other;
  };

  Table reference_table() {
    const Rel rows = source();
    return {rows, *rows->columns.begin(), *rows->columns.rbegin()};
  }
  Table distributed() {
    divided_by_[static_cast<int>(query.sources.size())] = 1;
    return reference_table();
  }

  static Expr equal(ColumnId left, ColumnId right) { return {"=", {left, right}, {}, {{left, right}}}; }
  static Rel join(const Rel& left, const Rel& right, const Expr& on) {
    return filter(make(Join{}, {left, right}), {on});
  }
  static Rel left_join(const Rel& left, const Table& right, const std::vector<Expr>& on) {
    return make(LeftJoin{on, right.tenant}, {left, right.rows});
  }

  Locality of(const Rel& root, const ColumnList& outputs = {}) {
    query.outputs = outputs;
    return locality(query, root, divided_by_);
  }

 private:
  std::map<int, int> divided_by_;
};

TEST_F(Shards, TheKeyIsTheOutputThatHasTheDistributionColumn) {
  const Table a = distributed();
  EXPECT_EQ(of(a.rows, {a.other, a.tenant}).key, 1);
  EXPECT_EQ(of(a.rows, {a.other}).key, std::nullopt);
  EXPECT_EQ(of(a.rows, {a.other}).obstacle, "");
}

TEST_F(Shards, DistributedTablesJoinOnlyOnThatColumn) {
  const Table a = distributed();
  const Table b = distributed();
  EXPECT_EQ(of(join(a.rows, b.rows, equal(a.tenant, b.tenant)), {b.tenant}).key, 0);
  EXPECT_THAT(of(join(a.rows, b.rows, equal(a.other, b.tenant))).obstacle, HasSubstr("a join"));
}

TEST_F(Shards, AReferenceTableJoinsOnAnythingButSuppliesNoRowsOfItsOwn) {
  const Table a = distributed();
  const Table r = reference_table();
  EXPECT_EQ(of(left_join(a.rows, r, {equal(a.other, r.other)}), {a.tenant}).key, 0);
  EXPECT_THAT(of(left_join(r.rows, a, {equal(a.tenant, r.tenant)})).obstacle, HasSubstr("outer join"));
  EXPECT_THAT(of(r.rows).obstacle, HasSubstr("no distributed table"));
  const Union both{{integer()}, {{a.tenant}, {r.tenant}}};
  EXPECT_THAT(of(make(both, {a.rows, r.rows})).obstacle, HasSubstr("set operation"));
}

TEST_F(Shards, APaddedColumnIsNoKey) {
  const Table a = distributed();
  const Table b = distributed();
  const Rel rows = left_join(a.rows, b, {equal(a.tenant, b.tenant)});
  EXPECT_EQ(of(rows, {b.tenant, a.tenant}).key, 1);
  EXPECT_THAT(of(make(Aggregate{{b.tenant}, {}}, {rows})).obstacle, HasSubstr("not grouped"));
}

TEST_F(Shards, AnOuterJoinsConditionSaysNothingOfItsLeftSide) {
  const Table a = distributed();
  const Table b = distributed();
  const Table c = distributed();
  const Rel rows = left_join(a.rows, b, {equal(a.tenant, b.tenant), equal(a.other, b.tenant)});
  EXPECT_THAT(of(join(rows, c.rows, equal(a.other, c.tenant))).obstacle, HasSubstr("a join"));
}

TEST_F(Shards, ASubqueryMustBeTiedByThatColumn) {
  const Table a = distributed();
  const Table b = distributed();
  const auto absent = [&](const Expr& tie) {
    return make(Lookup{Lookup::Anti}, {a.rows, filter(b.rows, {tie})});
  };
  EXPECT_EQ(of(absent(equal(a.tenant, b.tenant)), {a.tenant}).key, 0);
  EXPECT_THAT(of(absent(equal(a.other, b.tenant))).obstacle, HasSubstr("a subquery"));
}

TEST_F(Shards, NoGroupMaySpanThem) {
  const Table a = distributed();
  EXPECT_EQ(of(make(Aggregate{{a.other, a.tenant}, {}}, {a.rows}), {a.tenant}).key, 0);
  EXPECT_THAT(of(make(Aggregate{{a.other}, {}}, {a.rows})).obstacle, HasSubstr("not grouped"));
  EXPECT_THAT(of(make(Window{{a.other}, {}}, {a.rows})).obstacle, HasSubstr("a window"));
  EXPECT_THAT(of(make(Order{{{a.tenant}}, {}, {"LIMIT 1"}}, {a.rows})).obstacle, HasSubstr("LIMIT"));
}

}  // namespace
}  // namespace pg_trickle::delta
