// Which periods of the calendar lie wholly within which.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::matching {

// An expression that depends only on the period, such as the day, in which a time lies.
struct Period {
  enum Unit { Second, Minute, Hour, Day, Week, Month, Quarter, Year } unit;
  Node* time;
  bool is_start;       // it gives the period's first instant
  std::string zone{};  // empty unless it names one
};

std::optional<Period> period_of(Node* expression);
// Whether `wanted` is the same for a time as for the start of its period `kept`.
bool determines(const Period& kept, const Period& wanted, const std::string& session_zone);

}  // namespace pg_trickle::matching
