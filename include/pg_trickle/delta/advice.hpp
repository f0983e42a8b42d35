// Which indexes on the sources save refreshes more than they cost the writers.
#pragma once

#include "pg_trickle/delta/plan.hpp"

namespace pg_trickle::delta {

// What became of one source, over the same period for all.
struct Traffic {
  double rows = 0;
  std::map<int, double> distinct{};  // values, by attribute number, where they have been counted
  double changes = 0;                // that the query could see; each may have taken a lookup
  double changed_rows = 0;
  double index_entries = 0;     // that each of its indexes gained
  double updates_in_place = 0;  // which no index saw
};

struct Workload {
  // Without any, every lookup is taken to be frequent.
  enum Evidence { None, ServerCounts, Refreshes } evidence = None;
  int refreshes = 0;
  std::map<int, Traffic> sources{};
  // An estimate of the source's rows that meet a condition.
  std::function<double(int source, const std::string& condition)> rows_where{};
};

struct Advice {
  int source;
  SourceIndex index;  // unless it exists, its name is what follows CREATE INDEX ON table
  std::string reason;
};

// Whether `longer` serves every lookup that `shorter` does, and has more columns.
bool is_prefix(const SourceIndex& shorter, const SourceIndex& longer);
// None is a prefix of another.
std::vector<Advice> indexes_to_create(const Plan& plan, const Workload& workload);
// Those that serve the plan's lookups, but are not worth their upkeep to it.
std::vector<Advice> indexes_not_needed(const Plan& plan, const Workload& workload);

}  // namespace pg_trickle::delta
