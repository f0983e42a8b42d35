// What the planner cannot know about a refresh's statements.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::refresh {

// Our planner hooks act only while one of these exists.
class OwnStatement : pg::Scope {
 public:
  OwnStatement();
  ~OwnStatement();

 private:
  bool outer_;
};

// For the planner's hooks. They raise errors the server's way.
bool give_statistics(const RangeTblEntry& relation, VariableStatData& facts);
void adjust_paths(RelOptInfo* rows, const RangeTblEntry& relation);

}  // namespace pg_trickle::refresh
