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

ColumnSet equated_columns(const Query& query) {
  ColumnSet keys;
  transform(query.root, [&](const Rel& node) {
    for (const Expr* expr : expressions(node->op)) {
      if (expr->equates) keys.insert({expr->equates->first, expr->equates->second});
    }
    return node;
  });
  return keys;
}

}  // namespace

bool is_repeatable(const Rel& rel) {
  return rel->shape == Shape::Linear && (rel->size <= kMaxRepeatedOperators || scan_under(rel) != nullptr) &&
         is_stable(rel);
}

std::vector<Stage> Splitter::finish() && {
  join_keys_ = equated_columns(query);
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
  if (rel->is<Shared>()) return cut_shared(rel);
  if (const auto* rows = rel->as<Generate>()) return rows->opaque.empty() && !rows->clock ? rel : store(rel);
  std::vector<Rel> inputs;
  for (const Rel& input : rel->inputs) inputs.push_back(cut(input));
  if (rel->is<BoundTest>() && !inputs[1]->is<Scan>()) inputs[1] = store(inputs[1]);
  // Rows that must be stored anyway are stored before a subquery's bound sifts them. The index for it is then
  // ours, and costs the source's writers nothing.
  if (rel->is<BoundTest>() && reads_source(rel->inputs[1])) inputs[0] = linear(inputs[0]);
  if (const auto* recursive = rel->as<Recursive>()) return store_recursion(*recursive, inputs);
  if (rel->is<Join>() || depends_on_right(*rel)) {
    for (Rel& input : inputs) input = with_keys_indexable(input);
  }
  if (rel->free.empty() && makes_groups(*rel))
    return store(make(rel->op, {Rule::arrange_input(*this, make(rel->op, inputs))}));
  if (rel->is<Union>()) {
    for (Rel& branch : inputs) branch = linear(branch);
  } else if (rel->is<LeftJoin>()) {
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

// The step must be linear, and carry the weights of its working rows.
Rel Splitter::store_recursion(const Recursive& recursive, std::vector<Rel> inputs) {
  const std::function<Rel(const Rel&)> with_inputs_stored = [&](const Rel& rel) {
    if (rel->free.empty()) return linear(rel);
    std::vector<Rel> parts = rel->inputs;
    std::ranges::transform(parts, parts.begin(), with_inputs_stored);
    return make(rel->op, parts);
  };
  inputs = {linear(inputs[0]), with_inputs_stored(inputs[1])};
  Rel scan = store(make(recursive, inputs));
  const bool linear_step =
      inputs[1]->shape == Shape::Linear && std::ranges::none_of(nodes(inputs[1]), [&](const Node* node) {
        return node->is<Union>() && node->free.contains(recursive.working.anchor.value_or(-1));
      });
  const bool exact =
      recursive.keeps_duplicates ||
      std::ranges::all_of(recursive.rows.columns, [&](ColumnId column) { return query.type(column).exact; });
  if (!linear_step)
    stages_.back().why = {"a recursive term with an outer join, a subquery or a set operation"};
  if (!exact) stages_.back().why = {"a recursive UNION of values that can be equal and look different"};
  return scan;
}

// No index on a source or a stage leads from a key that is computed from it to its rows.
Rel Splitter::with_keys_indexable(const Rel& rel) {
  ColumnSet computed;
  Rel below = rel;
  for (; below->is<Filter, Map>(); below = below->inputs[0]) {
    if (!below->free.empty()) return make(below->op, {with_keys_indexable(below->inputs[0])});
    computed.merge((below->columns - below->inputs[0]->columns) & join_keys_);
  }
  const bool served = std::ranges::all_of(computed, [&](ColumnId key) {
    return source_under(below) && (!query.columns[key].source_name.empty() || query.columns[key].monotone);
  });
  return served || below->is<Generate>() ? rel : store(rel);
}

}  // namespace pg_trickle::delta
