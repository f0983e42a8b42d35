// What the planner cannot know about a refresh's statements.
#pragma once

namespace pg_trickle::refresh {

void inform_planner();

}  // namespace pg_trickle::refresh
