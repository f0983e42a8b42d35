#include "pg_trickle/immediate/overlay.hpp"

namespace pg_trickle::immediate {

void Overlay::put(MinimalTuple row, int64 weight) {
  const char* first = reinterpret_cast<const char*>(row);
  (weight > 0 ? added_ : removed_).push_back({{first, first + row->t_len}, std::abs(weight)});
  bytes_ += int64{row->t_len} + int64{sizeof(Row)};
}

bool Overlay::seal() {
  std::ranges::sort(hidden_);
  return std::ranges::adjacent_find(hidden_) == hidden_.end();
}

}  // namespace pg_trickle::immediate
