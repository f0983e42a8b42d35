#include "pg_trickle/delta/ir.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <iterator>
#include <map>

namespace pg_trickle::delta {
namespace {

template <class Item>
ColumnSet with(ColumnSet columns, const std::vector<Item>& added) {
  for (const Item& computed : added) columns.insert(computed.column);
  return columns;
}

ColumnSet visible_columns(const Node& node) {
  const auto first = [&] { return node.inputs[0]->columns; };
  return std::visit(Match{[](const Scan& op) {
                            return set_of(op.columns) | (op.weight ? ColumnSet{*op.weight} : ColumnSet{});
                          },
                          [](const Stored& op) { return set_of(op.columns) | ColumnSet{op.ctid}; },
                          [](const Named& op) { return set_of(op.columns); },
                          [](const Generate& op) { return set_of(op.columns); },
                          [](const Union& op) { return set_of(op.columns); },
                          [](const Recursive& op) { return set_of(op.rows.columns); },
                          [&](const Map& op) { return with(first(), op.columns); },
                          [&](const Window& op) { return with(first(), op.calls); },
                          [&](const Join&) { return first() | node.inputs[1]->columns; },
                          [&](const LeftJoin&) { return first() | node.inputs[1]->columns; },
                          [&](const BoundTest& op) { return first() | ColumnSet{op.column}; },
                          [&](const Lookup& op) {
                            return op.kind <= Lookup::Anti ? first() : first() | ColumnSet{op.column};
                          },
                          [](const Aggregate& op) { return with(set_of(op.keys), op.calls); },
                          [&](const Order& op) {
                            return op.top && op.top->rank ? first() | ColumnSet{*op.top->rank} : first();
                          },
                          [&](const auto&) { return first(); }},
                    node.op);
}

Shape shape_of(const Node& node) {
  if (node.is<Aggregate, Window, Order, Recursive>()) return Shape::Blocking;
  if (node.is<Lookup>() && node.as<Lookup>()->counted) return node.inputs[0]->shape;
  if (depends_on_right(node)) return std::max(Shape::Reaching, node.inputs[0]->shape);
  // The bound is a stage of its own.
  if (node.is<BoundTest>()) return node.inputs[0]->shape;
  Shape shape = Shape::Linear;
  for (const Rel& input : node.inputs) shape = std::max(shape, input->shape);
  // A union hides the columns that say which rows a change reaches.
  return node.is<Union>() && shape != Shape::Linear ? Shape::Blocking : shape;
}

void collect(const Rel& rel, std::vector<const Node*>& found) {
  found.push_back(rel.get());
  if (rel->is<Shared>()) return;
  for (const Rel& input : rel->inputs) collect(input, found);
}

Rel lift_correlated(const Rel& rel, std::vector<Expr>& lifted) {
  const auto* top = rel->as<Filter>();
  if (top == nullptr || rel->free.empty()) return rel;
  Rel below = lift_correlated(rel->inputs[0], lifted);
  if ((top->condition.uses - below->columns).empty()) return make(*top, {below});
  lifted.push_back(top->condition);
  return below;
}

}  // namespace

ColumnList Union::in_branch(const ColumnList& branch, const ColumnList& wanted) const {
  ColumnList renamed;
  for (const ColumnId column : wanted) {
    const auto position = std::ranges::find(columns, column);
    if (position != columns.end()) renamed.push_back(branch[position - columns.begin()]);
  }
  return renamed;
}

Rel make(Operator op, std::vector<Rel> inputs) {
  auto node = std::make_shared<Node>(Node{std::move(op), std::move(inputs)});
  node->columns = visible_columns(*node);
  node->shape = shape_of(*node);
  ColumnSet supplied;
  node->free = uses(node->op);
  for (const Rel& input : node->inputs) {
    node->free = std::move(node->free) | (input->free - supplied);
    supplied = std::move(supplied) | input->columns;
    if (!node->is<Shared>()) node->size += input->size;
  }
  if (const auto* recursive = node->as<Recursive>()) supplied.insert(recursive->working.anchor.value_or(-1));
  node->free = node->free - supplied;
  if (const auto* lookup = node->as<Lookup>()) {
    node->size += static_cast<int>(lookup->tests.size()) * node->inputs[1]->size;
  }
  // Repeated inputs can double it at every level.
  node->size = std::min(node->size, kMaxOperators + 1);
  return node;
}

Rel with_input(const Node& node, size_t place, Rel input) {
  std::vector<Rel> inputs = node.inputs;
  inputs[place] = std::move(input);
  return make(node.op, std::move(inputs));
}

Rel filter(Rel input, const std::vector<Expr>& conditions) {
  for (const Expr& condition : conditions) input = make(Filter{condition}, {input});
  return input;
}

Rel united(const ColumnList& columns, const std::vector<Rel>& parts) {
  return make(Union{columns, std::vector(parts.size(), columns)}, parts);
}

Rel share(const Rel& rows) { return rows->free.empty() ? make(Shared{}, {rows}) : rows; }

Rel make_below_correlation(Operator op, std::vector<Rel> inputs) {
  std::vector<Expr> lifted;
  inputs[0] = lift_correlated(inputs[0], lifted);
  // Independent columns share one SELECT list.
  auto* map = std::get_if<Map>(&op);
  if (const auto* below = inputs[0]->as<Map>();
      map != nullptr && below != nullptr && (uses(op) & with(ColumnSet{}, below->columns)).empty()) {
    map->columns.insert(map->columns.begin(), below->columns.begin(), below->columns.end());
    inputs[0] = Rel(inputs[0]->inputs[0]);
  }
  if (std::holds_alternative<Join>(op)) inputs[1] = lift_correlated(inputs[1], lifted);
  return filter(make(std::move(op), std::move(inputs)), lifted);
}

std::string name(ColumnId column) { return fmt::format("c{}", column); }

Expr reference(ColumnId column) { return {name(column), {column}}; }

std::vector<const Expr*> expressions(const Operator& op) {
  std::vector<const Expr*> found;
  const auto add = [&](const auto& items, auto member) {
    for (const auto& item : items) found.push_back(&std::invoke(member, item));
  };
  std::visit(Match{[&](const Generate& o) { found.push_back(&o.select); },
                   [&](const Filter& o) { found.push_back(&o.condition); },
                   [&](const Order& o) { found.push_back(&o.limit); },
                   [&](const Map& o) { add(o.columns, &Computed::value); },
                   [&](const Window& o) {
                     add(o.calls, &WindowCall::call);
                     add(o.calls, &WindowCall::frame);
                   },
                   [&](const Aggregate& o) { add(o.calls, &AggregateCall::call); },
                   [&](const LeftJoin& o) { add(o.on, std::identity{}); },
                   [&](const Lookup& o) { add(o.tests, std::identity{}); }, [](const auto&) {}},
             op);
  return found;
}

ColumnSet uses(const Operator& op) {
  ColumnSet used;
  for (const Expr* expr : expressions(op)) used.insert(expr->uses.begin(), expr->uses.end());
  const auto add = [&](const ColumnList& list) { used.insert(list.begin(), list.end()); };
  std::visit(
      Match{[&](const LeftJoin& o) { used.insert(o.marker); },
            [&](const BoundTest& o) {
              add({o.operand, o.bound});
            },
            [&](const Named& o) {
              if (o.anchor) used.insert(*o.anchor);
            },
            [&](const Recursive& o) { std::ranges::for_each(o.rows.branches, add); },
            [&](const Lookup& o) {
              if (o.kind == Lookup::Scalar || o.kind == Lookup::Array) used.insert(o.result);
            },
            [&](const Union& o) { std::ranges::for_each(o.branches, add); },
            [&](const Window& o) {
              add(o.keys + o.tie_breakers + o.settled_by);
              for (const WindowCall& call : o.calls) add(columns_of(call.order));
            },
            [&](const Aggregate& o) {
              add(o.keys + o.settled_by);
              for (const AggregateCall& call : o.calls) add(call.arguments);
            },
            [&](const Order& o) { add(o.keys + columns_of(o.sort) + o.settled_by); }, [](const auto&) {}},
      op);
  return used;
}

std::vector<const Node*> nodes(const Rel& rel) {
  std::vector<const Node*> found;
  collect(rel, found);
  return found;
}

const Scan* scan_under(const Rel& rel) {
  return rel->is<Filter, Map>() ? scan_under(rel->inputs[0]) : rel->as<Scan>();
}

std::optional<int> source_under(const Rel& rel) {
  const Scan* scan = scan_under(rel);
  return scan != nullptr && scan->input.kind == Input::Source ? std::optional(scan->input.index)
                                                              : std::nullopt;
}

bool is_stable(const Rel& rel) {
  return std::ranges::all_of(nodes(rel), [](const Node* node) {
    return std::ranges::all_of(expressions(node->op),
                               [](const Expr* expr) { return expr->unstable.empty(); });
  });
}

bool makes_groups(const Node& node) {
  const auto* order = node.as<Order>();
  return order != nullptr ? !order->keys.empty() || !order->limit.sql.empty() || order->top
                          : node.is<Aggregate, Window>();
}

bool looks_up_right(const Node& node) {
  if (node.is<Join>()) return node.inputs[1]->shape == Shape::Blocking;
  return node.is<LeftJoin>() && node.inputs[1]->shape != Shape::Linear;
}

ColumnSet operator|(ColumnSet left, const ColumnSet& right) {
  left.insert(right.begin(), right.end());
  return left;
}

ColumnSet operator&(const ColumnSet& left, const ColumnSet& right) {
  ColumnSet both;
  std::ranges::set_intersection(left, right, std::inserter(both, both.end()));
  return both;
}

ColumnSet operator-(const ColumnSet& left, const ColumnSet& right) {
  ColumnSet rest;
  std::ranges::set_difference(left, right, std::inserter(rest, rest.end()));
  return rest;
}

Rel padded(const Query& query, const Rel& rows, const ColumnSet& columns) {
  Map padding;
  for (const ColumnId column : columns)
    padding.columns.push_back({column, {query.type(column).null + query.type(column).collate}});
  return make(padding, {rows});
}

Rel unmatched(const Query& query, const Rel& left, const Rel& right, const std::vector<Expr>& on) {
  return padded(query, make(Lookup{Lookup::Anti}, {left, filter(right, on)}), right->columns);
}

const ColumnList& group_keys(const Node& node) {
  if (const auto* aggregate = node.as<Aggregate>()) return aggregate->keys;
  if (const auto* window = node.as<Window>()) return window->keys;
  static const ColumnList kNone;
  return node.is<Order>() ? node.as<Order>()->keys : kNone;
}

bool depends_on_right(const Node& node) { return node.is<Lookup, LeftJoin>() || looks_up_right(node); }

std::string SortKey::direction() const {
  std::string order = !by_operator.empty() ? " USING " + by_operator : descending ? " DESC" : "";
  if (by_operator.empty() && nulls_first == descending) return order;
  return order + (nulls_first ? " NULLS FIRST" : " NULLS LAST");
}

ColumnList columns_of(const SortKeys& order) {
  ColumnList columns;
  for (const SortKey& key : order) columns.push_back(key.column);
  return columns;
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
      if (node->is<Join>() || depends_on_right(*node)) binders.push_back(&input);
    }
    Rel changed = change(inputs == node->inputs ? node : make(node->op, inputs), outer);
    if (node->is<Shared>()) shared[node.get()] = changed;
    return changed;
  };
  return visit(root, {});
}

Rel transform(const Rel& rel, const std::function<Rel(const Rel&)>& change) {
  return transform_with_binders(rel,
                                [&](const Rel& node, const Binders& /*binders*/) { return change(node); });
}

Rel replace(const Rel& rel, const Node* from, const Rel& to) {
  if (rel.get() == from) return to;
  if (rel->is<Shared>()) return rel;
  std::vector<Rel> inputs;
  for (const Rel& input : rel->inputs) inputs.push_back(replace(input, from, to));
  return inputs == rel->inputs ? rel : make(rel->op, inputs);
}

Rel rename(const Rel& rel, const ColumnList& from, const ColumnList& to) {
  return make(Union{to, {from}}, {rel});
}

}  // namespace pg_trickle::delta
