// What the planner cannot know about a refresh's statements.
#pragma once

#include "pg_trickle/refresh/context.hpp"

extern "C" {
#include <optimizer/cost.h>
#include <optimizer/planmain.h>
}

namespace pg_trickle::refresh {

struct PlannerHints {
  // The pages that a change leads to are mostly in memory, and a scan would push the application's out.
  bool is_delta = false;
  // Every table is reached by an index. The planner would take a scan that it expects to end early.
  bool probes = false;
  bool keeps_join_order = false;
  decltype(Context::Planning::named_rows) named_rows{};
};

// Our planner hooks act only while one of these exists.
class OwnStatement : pg::Scope {
 public:
  explicit OwnStatement(const PlannerHints& hints = {});
  ~OwnStatement();

 private:
  InContext context_;
  double seq_cost_ = seq_page_cost;
  double random_cost_ = random_page_cost;
  bool seqscan_ = enable_seqscan;
  bool bitmapscan_ = enable_bitmapscan;
  int join_limit_ = join_collapse_limit;
  int from_limit_ = from_collapse_limit;
};

// For the planner's hooks. They raise errors the server's way.
Query* prepare_for_planning(Query* query);
bool give_statistics(const RangeTblEntry& relation, AttrNumber column, VariableStatData& facts);
void adjust_paths(PlannerInfo* query, RelOptInfo* rows, const RangeTblEntry& relation);
void adjust_join(PlannerInfo* query, RelOptInfo* rows, RelOptInfo* outer, RelOptInfo* inner, JoinType type,
                 const JoinPathExtraData& join);
void expect_at_least(RelOptInfo* rows, double count);

}  // namespace pg_trickle::refresh
