#include "pg_trickle/delta/split.hpp"

#include <algorithm>

namespace pg_trickle::delta {
namespace {

// A shared input this small and linear is cheaper to repeat than to store.
constexpr int kMaxRepeatedOperators = 16;

bool reads_source(const Rel& rel) {
  return std::ranges::any_of(nodes(rel), [](const Node* node) {
    const auto* scan = node->as<Scan>();
    return scan != nullptr && scan->input.kind == Input::Source;
  });
}

bool needs_own_stage(const Node& node) {
  if (!node.free.empty()) return false;
  if (const auto* order = node.as<Order>()) return !order->keys.empty() || !order->limit.sql.empty();
  return node.as<Aggregate>() != nullptr || node.as<Window>() != nullptr;
}

}  // namespace

bool is_repeatable(const Rel& rel) {
  if (rel->shape != Shape::Linear || rel->size > kMaxRepeatedOperators) return false;
  return std::ranges::all_of(nodes(rel), [](const Node* node) {
    return std::ranges::all_of(expressions(node->op),
                               [](const Expr* expr) { return expr->unstable.empty(); });
  });
}

std::vector<Stage> Splitter::finish() && {
  Rel last = cut(query.root);
  stages_.push_back({last});
  return std::move(stages_);
}

Rel Splitter::store(const Rel& body) {
  if (!body->free.empty()) return body;
  stages_.push_back({body});
  return make(Scan{{Input::Stage, static_cast<int>(stages_.size()) - 1}, list_of(body->columns)});
}

Rel Splitter::linear(const Rel& rel) { return rel->shape == Shape::Linear ? rel : store(rel); }

Rel Splitter::stored(const Rel& rel) { return reads_source(rel) ? store(rel) : linear(rel); }

Rel Splitter::cut(const Rel& rel) {
  if (rel->size > kMaxOperators || stages_.size() > kMaxOperators)
    throw Unsupported("a query of more than " + std::to_string(kMaxOperators) + " operators");
  if (rel->as<Shared>() != nullptr) return cut_shared(rel);
  if (const auto* rows = rel->as<Generate>()) return rows->opaque.empty() && !rows->clock ? rel : store(rel);
  std::vector<Rel> inputs;
  for (const Rel& input : rel->inputs) inputs.push_back(cut(input));
  if (needs_own_stage(*rel)) return store(make(rel->op, {Rule::arrange_input(*this, make(rel->op, inputs))}));
  if (rel->as<Union>() != nullptr) {
    for (Rel& branch : inputs) branch = linear(branch);
  } else if (rel->as<LeftJoin>() != nullptr) {
    inputs[1] = linear(inputs[1]);
  } else if (const auto* lookup = rel->as<Lookup>();
             lookup != nullptr && lookup->kind != Lookup::Any && inputs[1]->free.empty()) {
    inputs[0] = stored(inputs[0]);
  }
  return make(rel->op, std::move(inputs));
}

Rel Splitter::cut_shared(const Rel& rel) {
  if (const auto known = shared_.find(rel); known != shared_.end()) return known->second;
  const Rel body = cut(rel->inputs[0]);
  return shared_[rel] = is_repeatable(body) ? body : store(body);
}

}  // namespace pg_trickle::delta
