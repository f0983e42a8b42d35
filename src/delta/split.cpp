// Cuts a query into stages, so that each has at most one Blocking operator, at its top.
#include <algorithm>

#include "pg_trickle/delta/plan.hpp"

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

bool repeatable(const Rel& rel) {
  if (rel->shape != Shape::Linear || rel->size > kMaxRepeatedOperators) return false;
  return std::ranges::all_of(nodes(rel), [](const Node* node) {
    return std::ranges::all_of(expressions(node->op),
                               [](const Expr* expr) { return expr->unstable.empty(); });
  });
}

// A removed extreme is replaced through an index, if it is a column of the one table that the input reads.
bool may_reread_input(const AggregateCall& call, const Rel& input) {
  return call.is_extreme() ? scan_holding(input, call.argument) == nullptr
                           : call.kind == AggregateCall::Other;
}

// No index on a source leads from such a key to its rows.
bool computes_any(const Rel& rel, ColumnSet keys) {
  return std::ranges::any_of(nodes(rel), [&](const Node* node) {
    if (const auto* all = node->as<Union>()) {
      for (const ColumnList& branch : all->branches)
        keys.merge(set_of(all->in_branch(branch, list_of(keys))));
    }
    if (node->as<Generate>() != nullptr) return !node->free.empty() && !(node->columns & keys).empty();
    const auto* map = node->as<Map>();
    return map != nullptr && std::ranges::any_of(map->columns, [&](const Computed& computed) {
             return keys.contains(computed.column) && !computed.value.uses.empty();
           });
  });
}

bool only_adds_up(const Aggregate& aggregate) {
  return std::ranges::none_of(aggregate.calls, [](const AggregateCall& call) {
    return call.is_extreme() || call.kind == AggregateCall::Other;
  });
}

class Splitter {
 public:
  explicit Splitter(const Query& query) : query_(query) {}

  std::vector<Stage> finish() && {
    Rel last = cut(query_.root);
    stages_.push_back({last});
    return std::move(stages_);
  }

 private:
  // A correlated tree has no rows of its own to store; it stays part of the lookup that evaluates it.
  Rel store(const Rel& body, Rule rule = Rule::Weights) {
    if (!body->free.empty()) return body;
    stages_.push_back({body, rule});
    return make(Scan{{Input::Stage, static_cast<int>(stages_.size()) - 1}, list_of(body->columns)});
  }

  Rel linear(const Rel& rel) { return rel->shape == Shape::Linear ? rel : store(rel); }

  // Where one change can affect every row, those rows are read from a stage and not from the sources.
  Rel stored(const Rel& rel) { return reads_source(rel) ? store(rel) : linear(rel); }

  Rel cut(const Rel& rel) {
    if (rel->size > kMaxOperators || stages_.size() > kMaxOperators) {
      throw Unsupported("a query of more than " + std::to_string(kMaxOperators) + " operators");
    }
    if (rel->as<Shared>() != nullptr) return cut_shared(rel);
    if (const auto* rows = rel->as<Generate>()) return rows->opaque.empty() ? rel : store(rel);
    if (rel->as<ClockTest>() != nullptr) {
      Rel tested = cut(rel->inputs[0]);
      return make(rel->op, {tested, store(rel->inputs[1], Rule::Clock)});
    }
    std::vector<Rel> inputs;
    for (const Rel& input : rel->inputs) inputs.push_back(cut(input));
    if (needs_own_stage(*rel)) return store(make(rel->op, {group_input(*rel, inputs[0])}));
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

  Rel cut_shared(const Rel& rel) {
    if (const auto known = shared_.find(rel); known != shared_.end()) return known->second;
    const Rel body = cut(rel->inputs[0]);
    return shared_[rel] = repeatable(body) ? body : store(body);
  }

  static bool needs_own_stage(const Node& node) {
    if (!node.free.empty()) return false;
    if (const auto* order = node.as<Order>()) return !order->keys.empty() || !order->limit.sql.empty();
    return node.as<Aggregate>() != nullptr || node.as<Window>() != nullptr;
  }

  // The matched rows of an outer join are an inner join, so only the others need storing. No index can search
  // the union of the two, which therefore suits only a reader that never looks rows up.
  Rel storing_only_unmatched(const Rel& rel) {
    if (rel->shape == Shape::Linear || !rel->free.empty()) return rel;
    if (rel->as<Filter>() != nullptr || rel->as<Map>() != nullptr)
      return make(rel->op, {storing_only_unmatched(rel->inputs[0])});
    const auto* outer = rel->as<LeftJoin>();
    const Rel matched = outer != nullptr ? filter(make(Join{}, rel->inputs), outer->on) : nullptr;
    if (!matched || !repeatable(matched)) return rel;
    const Rel padded = unmatched(query_, rel->inputs[0], rel->inputs[1], outer->on);
    const ColumnList columns = list_of(rel->columns);
    return make(Union{columns, {columns, columns}}, {matched, make(padded->op, {store(padded->inputs[0])})});
  }

  Rel group_input(const Node& node, const Rel& input) {
    const auto* aggregate = node.as<Aggregate>();
    if (aggregate != nullptr && only_adds_up(*aggregate)) return linear(storing_only_unmatched(input));
    const bool rereads_each_change =
        aggregate == nullptr ||
        std::ranges::count(aggregate->calls, AggregateCall::Other, &AggregateCall::kind) > 0;
    if (rereads_each_change && computes_any(input, set_of(group_keys(node)))) return store(input);
    const auto may_reread = [&](const AggregateCall& call) { return may_reread_input(call, input); };
    const bool accumulates = aggregate != nullptr && std::ranges::none_of(aggregate->calls, may_reread);
    return accumulates || !group_keys(node).empty() ? linear(input) : stored(input);
  }

  const Query& query_;
  std::vector<Stage> stages_;
  std::map<Rel, Rel> shared_;
};

}  // namespace

const ColumnList& group_keys(const Node& node) {
  if (const auto* aggregate = node.as<Aggregate>()) return aggregate->keys;
  if (const auto* window = node.as<Window>()) return window->keys;
  return std::get<Order>(node.op).keys;
}

std::optional<int> stage_holding_keys(const Node& node) {
  const Scan* scan = scan_under(node.inputs[0]);
  const bool holds = scan != nullptr && scan->input.kind == Input::Stage && !group_keys(node).empty() &&
                     std::ranges::includes(set_of(scan->columns), set_of(group_keys(node)));
  return holds ? std::optional(scan->input.index) : std::nullopt;
}

std::vector<Stage> split(const Query& query) { return Splitter(query).finish(); }

}  // namespace pg_trickle::delta
