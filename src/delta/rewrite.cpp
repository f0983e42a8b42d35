#include "pg_trickle/delta/rewrite.hpp"

#include <map>

#include "pg_trickle/delta/prune.hpp"

namespace pg_trickle::delta {

void rewrite(Query& query) {
  Rel root = prune(query.root, set_of(query.outputs));
  root = expose_join_keys(query, push_filters_down(root));
  root = bound_ranks(query, decorrelate_aggregates(query, root));
  query.root = divide_by_partition(query, separate_aggregates(query, root));
}

Rel transform_with_binders(const Rel& root, const std::function<Rel(const Rel&, const Binders&)>& change) {
  std::map<const Node*, Rel> shared;
  const std::function<Rel(const Rel&, Binders)> visit = [&](const Rel& node, Binders binders) {
    if (const auto known = shared.find(node.get()); known != shared.end()) return known->second;
    const Binders outer = binders;
    std::vector<Rel> inputs = node->inputs;
    for (Rel& input : inputs) {
      const Rel changed = visit(Rel(input), binders);
      input = changed;
      if (node->as<Join>() != nullptr || depends_on_right(*node)) binders.push_back(&input);
    }
    Rel changed = change(inputs == node->inputs ? node : make(node->op, inputs), outer);
    if (node->as<Shared>() != nullptr) shared[node.get()] = changed;
    return changed;
  };
  return visit(root, {});
}

}  // namespace pg_trickle::delta
