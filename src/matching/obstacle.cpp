#include "pg_trickle/matching/obstacle.hpp"

#include <fmt/format.h>

namespace pg_trickle::matching {
namespace {

const char* pattern_of(Obstacle::Cause cause) {
  switch (cause) {
    case Obstacle::None:
      break;
    case Obstacle::OtherJoins:
      return "no part of the query has its tables, joins and subqueries";
    case Obstacle::Volatile:
      return "the query calls a volatile function";
    case Obstacle::Cursor:
      return "the cursor may be named in WHERE CURRENT OF";
    case Obstacle::Condition:
      return "it has a condition that does not follow from the query's";
    case Obstacle::Grouping:
      return "its groups are not those of the query, nor finer ones";
    case Obstacle::DroppedRows:
      return "its {} drops or adds rows, and the query differs from it before that";
    case Obstacle::Order:
      return "it would lose the order of a subquery";
    case Obstacle::Column:
      return "it lacks a column from which to compute {}";
    case Obstacle::Aggregate:
      return "{}() cannot be computed from its columns";
    case Obstacle::Guards:
      return "one of the query's policies or security barriers could reveal the rows that another hides";
    case Obstacle::NotEnabled:
      return "its rewrite property is off";
    case Obstacle::Owner:
      return "its owner does not own {}";
    case Obstacle::Recomputed:
      return "it is recomputed because of {}";
    case Obstacle::Session:
      return "its rows can depend on who reads it: its query {}";
    case Obstacle::Children:
      return "{} is a temporary child of a source, or is being detached";
    case Obstacle::Failed:
      return "using it failed with SQLSTATE {}";
    case Obstacle::Writes:
      return "the statement writes or locks rows";
    case Obstacle::SwitchedOff:
      return "pg_trickle.rewrite is off";
    case Obstacle::Cost:
      return "the query is cheaper without it";
    case Obstacle::AnotherTable:
      return "another stream table answers instead";
    case Obstacle::Setting:
      return "it was created under another {}";
    case Obstacle::Function:
      return "the current role may not execute {}";
    case Obstacle::Locked:
      return "another transaction has locked it, or something that it needs";
    case Obstacle::Outdated:
      return "it has changed since the query was planned";
    case Obstacle::NoFold:
      return "reading it would run its query, because {}";
  }
  return "";
}

}  // namespace

std::string Obstacle::words() const { return fmt::format(fmt::runtime(pattern_of(cause)), object); }

}  // namespace pg_trickle::matching
