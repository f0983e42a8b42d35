#include "pg_trickle/delta/choices.hpp"

#include "pg_trickle/delta/keys.hpp"

#include <algorithm>

namespace pg_trickle::delta {
namespace {

bool lists_rows(const Node& node) { return node.is<Lookup>() && node.as<Lookup>()->kind == Lookup::Array; }

bool is_choice(const Query& query, const Node& node) {
  if (const auto* order = node.as<Order>()) return !order->top || order->top->counting == Top::Rows;
  if (const auto* aggregate = node.as<Aggregate>()) {
    return std::ranges::any_of(aggregate->calls, &AggregateCall::sees_order) ||
           std::ranges::any_of(aggregate->keys, [&](ColumnId key) { return !query.type(key).exact; });
  }
  const auto* window = node.as<Window>();
  return window != nullptr && std::ranges::any_of(window->calls, [](const WindowCall& call) {
           return call.extent != WindowCall::Rank && call.extent != WindowCall::DenseRank;
         });
}

// Each of its rows comes from one row of its first input, whose changes are all that its derivative has.
bool follows_first_input(const Node& node) { return node.is<Filter, Map, Lookup>() || looks_up_right(node); }

// The columns of `rows` that decide those, so that a document need not be built to be sorted.
ColumnList ingredients(const Rel& rows, ColumnSet columns) {
  for (Rel rel = rows; follows_first_input(*rel); rel = rel->inputs[0]) {
    if (const auto* map = rel->as<Map>()) {
      for (const Computed& computed : map->columns) {
        if (columns.erase(computed.column) > 0) columns = std::move(columns) | computed.value.uses;
      }
    }
    const auto* lookup = rel->as<Lookup>();
    if (lookup != nullptr && lookup->kind > Lookup::Anti && columns.erase(lookup->column) > 0)
      columns = std::move(columns) | uses(rel->op) | rel->inputs[1]->free;
  }
  return list_of(columns & rows->columns);
}

// The keys of the sources that no outer join pads, so that they are never NULL.
void add_source_keys(const Query& query, const Rel& rel, std::vector<ColumnList>& keys) {
  if (const auto* scan = rel->as<Scan>(); scan != nullptr && scan->input.kind == Input::Source) {
    if (const auto key = source_key(query, rel)) keys.push_back(*key);
  }
  if (rel->inputs.empty() || rel->is<Union>()) return;
  add_source_keys(query, rel->inputs[0], keys);
  if (rel->is<Join>() && !looks_up_right(*rel)) add_source_keys(query, rel->inputs[1], keys);
}

bool can_look_up(const Plan& plan, const Stage& stage, const ColumnList& key) {
  return std::ranges::all_of(key, [&](ColumnId column) {
    return stage.position(column) < stage.columns.size() && !plan.query.type(column).equals.empty();
  });
}

// Stored columns that identify a row under the stage's lookups. Constant rows need none.
std::optional<ColumnList> stored_key(const Plan& plan, const Stage& stage) {
  const Rel rows = rows_under_lookups(stage.body);
  if (std::ranges::none_of(nodes(rows), [](const Node* node) { return node->is<Scan>(); }))
    return ColumnList{};
  std::vector<ColumnList> keys;
  add_source_keys(plan.query, rows, keys);
  ColumnList all;
  for (const ColumnList& key : keys) {
    if (!can_look_up(plan, stage, key)) continue;
    if (is_unique(plan, rows, set_of(key))) return key;
    all = std::move(all) + key;
  }
  return !all.empty() && is_unique(plan, rows, set_of(all)) ? std::optional(all) : std::nullopt;
}

// Where a choice is evaluated only to add rows, given a key. The reach rule also evaluates those that another
// lookup is tied to, and those within a subquery's own lookups, to find the rows that a change reaches.
std::set<const Node*> covered_by_key(const Rel& body) {
  std::set<const Node*> covered;
  ColumnSet tied;
  for (Rel rel = body; follows_first_input(*rel); rel = rel->inputs[0]) {
    const bool is_tied = !((rel->columns - rel->inputs[0]->columns) & tied).empty();
    if (const auto* map = rel->as<Map>()) {
      for (const Computed& computed : map->columns) {
        if (tied.contains(computed.column)) tied = std::move(tied) | computed.value.uses;
      }
    }
    if (!depends_on_right(*rel)) continue;
    tied = std::move(tied) | uses(rel->op) | rel->inputs[1]->free;
    if (is_tied) continue;
    covered.insert(rel.get());
    for (Rel part = rel->inputs[1]; !part->inputs.empty(); part = part->inputs[0]) {
      if (part->is<Union>() && part->inputs.size() > 1) break;
      if (!lists_rows(*part)) covered.insert(part.get());
    }
  }
  return covered;
}

class Settler {
 public:
  Settler(const Plan& plan, std::set<const Node*> covered) : plan_(plan), covered_(std::move(covered)) {}
  bool left_any = false;  // to the key

  Rel settled(const Rel& rel, const ColumnSet& needed) {
    ColumnSet wanted = needed | uses(rel->op);
    std::vector<Rel> inputs = rel->inputs;
    for (size_t i = inputs.size(); i-- > 0;) {
      inputs[i] = settled(inputs[i], wanted);
      wanted = std::move(wanted) | inputs[i]->free;
    }
    Operator op = rel->op;
    if (lists_rows(*rel) && !inputs[1]->is<Order>()) {
      const ColumnList ties = tie_breakers(*rel, inputs[1], uses(op));
      if (!ties.empty()) inputs[1] = make(Order{.sort = {}, .settled_by = ties}, {inputs[1]});
    } else if (is_choice(plan_.query, *rel)) {
      const auto settle = [&](auto& choice, const ColumnSet& shown) {
        choice.settled_by = tie_breakers(*rel, inputs[0], shown);
      };
      std::visit(Match{[&](Order& order) { settle(order, needed - decided_by(order)); },
                       [&](Aggregate& aggregate) { settle(aggregate, uses(rel->op)); },
                       [&](Window& window) { settle(window, wanted); }, [](auto&) {}},
                 op);
    }
    return make(std::move(op), std::move(inputs));
  }

 private:
  ColumnList tie_breakers(const Node& choice, const Rel& rows, const ColumnSet& shown) {
    ColumnList columns = has_fixed_order(*rows) ? ColumnList{} : ingredients(rows, shown);
    if (columns.empty() || !covered_.contains(&choice)) return columns;
    left_any = true;
    return {};
  }

  // Rows that tie are the same in these.
  [[nodiscard]] ColumnSet decided_by(const Order& order) const {
    ColumnSet columns;
    for (const SortKey& key : order.sort) {
      if (plan_.query.type(key.column).exact && key.by_operator.empty()) columns.insert(key.column);
    }
    return columns;
  }

  // The elements of an array or a document come in their own order, which users count on.
  [[nodiscard]] bool has_fixed_order(const Node& node) const {
    if (const auto* scan = node.as<Scan>()) return is_clock(*scan);
    if (const auto* aggregate = node.as<Aggregate>()) return aggregate->keys.empty();
    const auto is_fixed = [&](const Rel& input) { return has_fixed_order(*input); };
    if (node.is<Join, LeftJoin>()) {
      const Node& right = *node.inputs[1];
      const Scan* scan = right.is<Union>() ? right.inputs[0]->as<Scan>() : nullptr;
      // Otherwise the planner may start from either side.
      const bool follows = !(right.free & node.inputs[0]->columns).empty() ||
                           node.inputs[0]->columns.empty() || (scan != nullptr && is_clock(*scan));
      if (!follows) return false;
    }
    const auto* lookup = node.as<Lookup>();
    if ((lookup != nullptr && lookup->kind > Lookup::Anti) || node.is<BoundTest>())
      return is_fixed(node.inputs[0]);
    return std::ranges::all_of(node.inputs, is_fixed);
  }

  [[nodiscard]] bool is_clock(const Scan& scan) const {
    const auto* rows =
        scan.input.kind == Input::Stage ? plan_.stages[scan.input.index].body->as<Generate>() : nullptr;
    return rows != nullptr && rows->clock && rows->one_row;
  }

  const Plan& plan_;
  std::set<const Node*> covered_;
};

}  // namespace

bool may_choose(const Query& query, const Rel& rel) {
  return std::ranges::any_of(nodes(rel),
                             [&](const Node* node) { return lists_rows(*node) || is_choice(query, *node); });
}

void secure_choices(const Plan& plan, Stage& stage) {
  if (stage.body->shape != Shape::Reaching || !stage.why.empty()) return;
  const std::optional<ColumnList> key = stage.choice_key ? stage.choice_key : stored_key(plan, stage);
  Settler settler(plan, key ? covered_by_key(stage.body) : std::set<const Node*>{});
  stage.body = settler.settled(stage.body, set_of(stage.columns));
  if (settler.left_any) stage.choice_key = key;
}

void take_back_by_key(const Plan& plan, Stage& stage) {
  if (stage.body->shape != Shape::Reaching || !stage.why.empty()) return;
  Rel first = stage.body;
  for (; first->shape != Shape::Linear; first = first->inputs[0]) {
    // A moving bound would reach every key. And a stored row that a choice would now leave out would not be
    // found.
    const bool keeps_rows =
        first->is<Map, LeftJoin>() || (first->is<Lookup>() && first->as<Lookup>()->kind > Lookup::Anti);
    if (first->is<BoundTest>() || (!keeps_rows && may_choose(plan.query, first))) return;
  }
  std::vector<ColumnList> keys;
  add_source_keys(plan.query, first, keys);
  const auto key = std::ranges::find_if(keys, [&](const ColumnList& columns) {
    return can_look_up(plan, stage, columns) && is_unique(plan, stage.body, set_of(columns));
  });
  if (key == keys.end()) return;
  stage.choice_key = *key;
  stage.only_by_key = true;
}

Rel rows_under_lookups(const Rel& body) {
  Rel rows = body;
  for (Rel rel = body; follows_first_input(*rel); rel = rel->inputs[0]) {
    if (depends_on_right(*rel)) rows = rel->inputs[0];
  }
  return rows;
}

}  // namespace pg_trickle::delta
