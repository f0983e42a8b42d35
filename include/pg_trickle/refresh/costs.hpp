// Whether deltas are worth it, by the size of the change and by what earlier refreshes took.
#pragma once

#include "pg_trickle/refresh/compiled.hpp"

namespace pg_trickle::refresh {

// Below this a delta is always quick, and its time says little about the next one's.
inline constexpr int64 kSmallChange = 1000;

double estimated_rows(capture::SourceId source);

struct ChangeSize {
  int64 rows = 0;
  std::map<capture::SourceId, int64> by_source{};
  double largest_share = 0;  // of a source's rows; 0 while each change is small

  // Some of the changes may be to columns that only other readers want. `count_visible` leaves those out.
  void add(capture::SourceId source, int64 changes, const std::function<int64()>& count_visible = nullptr);
};

bool may_choose_recompute(const Compiled& compiled);
// Nothing unless the table's mode lets us choose, and a recompute looks cheaper.
std::optional<catalog::Reason> prefer_recompute(const Compiled& compiled, const State& state,
                                                const ChangeSize& size);

// Costs are learnt in these, since time spent waiting for a busy machine says nothing about the next refresh.
// They leave out planning too, since the next refresh has the plan.
double cpu_milliseconds();
void leave_untimed(const std::function<void()>& planning);
void learn_recompute_cost(State& state, double milliseconds);
// `cancelled` are the sources, as numbered in the plan, whose changes the query could not see.
void learn_activity(const Compiled& compiled, State& state, const ChangeSize& size,
                    const std::set<int>& cancelled);
void learn_delta_cost(const Compiled& compiled, State& state, const ChangeSize& size, double milliseconds);

}  // namespace pg_trickle::refresh
