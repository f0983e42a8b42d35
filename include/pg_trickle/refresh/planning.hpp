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

void inform_planner();

}  // namespace pg_trickle::refresh
