#include "pg_trickle/delta/printer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

namespace pg_trickle::delta {
namespace {

using fmt::format;

// Conditions float up to the nearest SELECT that needs them. The planner turns EXISTS into a join only when
// the correlation stands in its outermost WHERE.
struct Block {
  std::string from;
  Strings where{};
  bool is_join = false;
};

std::string as(const std::string& value, ColumnId column) { return value + " AS " + name(column); }

Strings items_of(const std::vector<Computed>& columns) {
  Strings items{"*"};
  for (const Computed& computed : columns) items.push_back(as(computed.value.sql, computed.column));
  return items;
}

Strings sort_items(const SortKeys& order) {
  Strings items;
  for (const SortKey& key : order) items.push_back(name(key.column) + key.direction());
  return items;
}

std::string parenthesized(const Expr& expr) { return "(" + expr.sql + ")"; }

class Printer {
 public:
  Printer(const Plan& plan, int indent) : plan_(plan), indent_(indent) {}

  std::string select(const Block& block, const std::string& items) const {
    const std::string where =
        block.where.empty() ? "" : line() + "WHERE " + joined(block.where, (line() + "  AND ").c_str());
    return format("SELECT{}{}{}FROM {}{}", items.empty() ? "" : " ", items, line(), block.from, where);
  }

  Block print(const Rel& rel) {
    return std::visit([&](const auto& op) { return this->print(op, *rel); }, rel->op);
  }

 private:
  [[nodiscard]] std::string line() const {
    return "\n" + std::string(size_t{2} * std::min(indent_, kMaxIndent), ' ');
  }

  // What `body` prints, in parentheses and one level further in.
  std::string nested(const std::function<std::string()>& body) {
    ++indent_;
    std::string text = "(" + line();
    text += body() + ")";
    --indent_;
    return text;
  }

  std::string alias(const ColumnList& columns = {}) {
    return format(" t{}{}", ++aliases_, columns.empty() ? "" : "(" + joined(names(columns)) + ")");
  }

  Block subquery(const std::string& sql, const Node& node, const ColumnList& columns = {}) {
    return {(node.free.empty() ? "" : "LATERAL ") + sql + alias(columns)};
  }

  // An ON clause cannot see past its own parentheses, so a correlated join needs a lateral subquery.
  std::string right_operand(const Block& right, const Node& node) {
    if (!right.is_join) return right.from;
    return node.free.empty() ? "(" + right.from + ")"
                             : subquery("(" + select({right.from}, "*") + ")", node).from;
  }

  // `items` is called after the input is printed. With `fenced` then set, the planner does not merge the
  // result upwards.
  Block extend(const Node& node, const std::function<Strings()>& items, const bool& fenced = false) {
    Strings where;
    Block result = subquery(nested([&] {
                              Block input = print(node.inputs[0]);
                              const std::string list = joined(items());
                              if (fenced) return select(input, list) + " OFFSET 0";
                              where = std::move(input.where);
                              return select({input.from}, list);
                            }),
                            node);
    result.where = std::move(where);
    return result;
  }

  Block print(const Stored& rows, const Node& node) {
    const Stage& stage = plan_.stages[rows.stage];
    Strings items{as("r.ctid", rows.ctid)};
    for (size_t i = 0; i < rows.columns.size(); ++i)
      items.push_back(as("r." + stage.column_names[i], rows.columns[i]));
    return subquery(format("(SELECT {} FROM {} r)", joined(items), stage.table), node);
  }

  Block print(const Named& rows, const Node& /*node*/) { return {rows.name + alias(rows.columns)}; }

  Block print(const Scan& scan, const Node& node) {
    const bool source = scan.input.kind == Input::Source;
    Strings items;
    for (const ColumnId column : scan.columns) {
      const Column& info = plan_.query.columns[column];
      const std::string stored = !source       ? stored_name(plan_.stages[scan.input.index], column)
                                 : scan.weight ? format("a{}", info.attnum)
                                               : info.source_name;
      items.push_back(as("r." + stored, column));
    }
    if (scan.weight) items.push_back(as("r.w", *scan.weight));
    const std::string table = scan.weight ? delta_name(scan.input)
                              : source    ? plan_.query.sources[scan.input.index].table
                                          : plan_.stages[scan.input.index].table;
    return subquery(format("(SELECT {} FROM {} r)", joined(items), table), node);
  }

  Block print(const Generate& rows, const Node& node) {
    return subquery(parenthesized(rows.select), node, rows.columns);
  }

  Block print(const Filter& filter, const Node& node) {
    Block block = print(node.inputs[0]);
    block.where.push_back(parenthesized(filter.condition));
    return block;
  }

  // The planner writes a column's expression out wherever it is used, so a chain of them can double at every
  // link.
  bool grows_too_large(const Map& map) {
    constexpr size_t kMaxInlinedText = 8000;
    bool too_large = false;
    for (const Computed& computed : map.columns) {
      size_t largest = 0;
      for (const ColumnId used : computed.value.uses) largest = std::max(largest, inlined_[used]);
      inlined_[computed.column] = computed.value.sql.size() + largest * std::max(computed.value.mentions, 1);
      too_large = too_large || (largest > 0 && inlined_[computed.column] > kMaxInlinedText);
    }
    if (too_large) inlined_.clear();
    return too_large;
  }

  Block print(const Map& map, const Node& node) {
    bool fenced = false;
    return extend(
        node,
        [&] {
          fenced = grows_too_large(map);
          return items_of(map.columns);
        },
        fenced);
  }

  Block print(const Shared& /*shared*/, const Node& node) { return print(node.inputs[0]); }

  Block print(const Join& /*join*/, const Node& node) {
    const Block left = print(node.inputs[0]);
    const Block right = print(node.inputs[1]);
    return {left.from + line() + "CROSS JOIN " + right_operand(right, *node.inputs[1]),
            left.where + right.where, true};
  }

  Block print(const LeftJoin& join, const Node& node) {
    const Block left = print(node.inputs[0]);
    Block right = print(node.inputs[1]);
    for (const Expr& condition : join.on) right.where.push_back(parenthesized(condition));
    if (right.where.empty()) right.where.emplace_back("true");
    return {format("{}{}LEFT JOIN {} ON {}", left.from, line(), right_operand(right, *node.inputs[1]),
                   joined(right.where, " AND ")),
            left.where, true};
  }

  std::string select_from(const Rel& rel, const std::string& items, const Strings& clauses = {}) {
    return nested([&] { return joined(Strings{select(print(rel), items)} + clauses, line().c_str()); });
  }

  std::string exists(const Rel& rel) { return "EXISTS " + select_from(rel, ""); }

  std::string value(const Lookup& lookup, const Rel& rows) {
    if (lookup.kind == Lookup::Exists) return exists(rows);
    if (lookup.kind != Lookup::Any) {
      return (lookup.kind == Lookup::Array ? "ARRAY" : "") + select_from(rows, name(lookup.result));
    }
    std::string cases;
    for (const Expr& test : lookup.tests) {
      cases += format("WHEN {} THEN {} ", exists(filter(rows, {test})), cases.empty() ? "true" : "NULL");
    }
    return "CASE " + cases + "ELSE false END";
  }

  Block print(const Lookup& lookup, const Node& node) {
    if (lookup.kind > Lookup::Anti)
      return extend(node, [&] { return Strings{"*", as(value(lookup, node.inputs[1]), lookup.column)}; });
    Block block = print(node.inputs[0]);
    block.where.push_back((lookup.kind == Lookup::Anti ? "NOT " : "") + exists(node.inputs[1]));
    return block;
  }

  Block print(const BoundTest& test, const Node& node) {
    return extend(node, [&] {
      const std::string bound = select_from(node.inputs[1], name(test.bound));
      return Strings{"*", as(format("{} {} {}", name(test.operand), test.compare, bound), test.column)};
    });
  }

  std::string branch(const Union& all, size_t number, const Rel& rows) {
    Strings items = names(all.branches[number]);
    // The branches' own collations may disagree.
    for (size_t k = 0; k < items.size() && all.branches.size() > 1; ++k) {
      if (all.columns[k] < std::ssize(plan_.query.columns))
        items[k] += plan_.query.type(all.columns[k]).collate;
    }
    return select(print(rows), joined(items));
  }

  Block print(const Union& all, const Node& node) {
    return subquery(nested([&] {
                      Strings selects;
                      for (size_t i = 0; i < all.branches.size(); ++i)
                        selects.push_back(branch(all, i, node.inputs[i]));
                      return joined(selects, (line() + "UNION ALL" + line()).c_str());
                    }),
                    node, all.columns);
  }

  // An order in which only identical rows tie. Values come before their bytes, so that lists read well.
  [[nodiscard]] Strings settling_items(const ColumnList& columns) const {
    Strings items;
    for (const ColumnId column : columns) {
      const Type& type = plan_.query.type(column);
      const bool sorts =
          type.storable && !type.less.empty() && (type.exact || type.index == IndexMethod::Btree);
      if (sorts) items.push_back(name(column));
      if (!sorts || !type.exact)
        items.push_back(format(R"(pgtrickle_store.image({}) COLLATE "C")", name(column)));
    }
    return items;
  }

  // The node's input. A settled one comes in the order that the node needs, so that it is not sorted again.
  [[nodiscard]] Rel input_of(const Node& node, const ColumnList& settled_by, ColumnList keys,
                             const SortKeys& order) const {
    if (settled_by.empty()) return node.inputs[0];
    std::erase_if(keys, [&](ColumnId key) { return plan_.query.type(key).less.empty(); });
    return make(Order{.sort = ascending(keys) + order, .settled_by = settled_by}, node.inputs);
  }

  // Each is the first of its values, which an index can give without the others.
  static Rel settled_extremes(const Aggregate& aggregate, const Rel& input) {
    Rel row = make(Generate{{"SELECT"}, {}});
    for (const AggregateCall& call : aggregate.calls) {
      const ColumnId value = call.arguments[0];
      const Order first{.sort = {{value, call.kind == AggregateCall::Greatest}},
                        .limit = {"LIMIT 1"},
                        .settled_by = call.sees_order ? ColumnList{value} : ColumnList{}};
      row = make(Lookup{Lookup::Scalar, call.column, value},
                 {row, make(first, {filter(input, {sql("{} IS DISTINCT FROM NULL", value)})})});
    }
    return row;
  }

  Block print(const Aggregate& aggregate, const Node& node) {
    if (!aggregate.settled_by.empty() && aggregate.keys.empty() &&
        std::ranges::all_of(aggregate.calls, &AggregateCall::is_extreme))
      return print(settled_extremes(aggregate, node.inputs[0]));
    const Rel input = input_of(node, aggregate.settled_by, aggregate.keys, {});
    Strings items = names(aggregate.keys);
    for (const AggregateCall& call : aggregate.calls) items.push_back(as(call.call.sql, call.column));
    const std::string keys = aggregate.keys.empty() ? "()" : joined(names(aggregate.keys));
    return subquery(select_from(input, joined(items), {"GROUP BY " + keys}), node);
  }

  Block print(const Recursive& recursive, const Node& node) {
    return subquery(nested([&] {
                      const std::string& working = recursive.working.name;
                      return format("WITH RECURSIVE {} AS {}{}TABLE {}", working, nested([&] {
                                      const std::string first = branch(recursive.rows, 0, node.inputs[0]);
                                      return first + line() +
                                             (recursive.keeps_duplicates ? "UNION ALL" : "UNION") + line() +
                                             branch(recursive.rows, 1, node.inputs[1]);
                                    }),
                                    line(), working);
                    }),
                    node, recursive.rows.columns);
  }

  static std::string over(const Window& window, const WindowCall& call) {
    Strings order = sort_items(call.order);
    if (call.tells_peers_apart && !window.tie_breakers.empty())
      order.push_back(hash_of(Locator::RowHash, window.tie_breakers).sql);
    Strings parts;
    if (!window.keys.empty()) parts.push_back("PARTITION BY " + joined(names(window.keys)));
    if (!order.empty()) parts.push_back("ORDER BY " + joined(order));
    if (!call.frame.sql.empty()) parts.push_back(call.frame.sql);
    return format("{} OVER ({})", call.call.sql, joined(parts, " "));
  }

  Block print(const Window& window, const Node& node) {
    Strings items{"*"};
    for (const WindowCall& call : window.calls) items.push_back(as(over(window, call), call.column));
    const Rel input = input_of(node, window.settled_by, window.keys, window.calls[0].order);
    return subquery(select_from(input, joined(items)), node);
  }

  Block print(const Order& order, const Node& node) {
    if (order.top && order.top->rank) {
      const char* function = std::array{"row_number()", "rank()", "dense_rank()"}[order.top->counting];
      const ColumnId rank = *order.top->rank;
      const Rel ranked = make(Window{order.keys, {{rank, {function}, order.sort}}}, node.inputs);
      return subquery(select_from(filter(ranked, {sql("{} <= {}", rank, order.top->count)}), "*"), node);
    }
    Strings clauses;
    // More columns would change what a tie is, or come before a key of DISTINCT ON.
    const bool sorts_below =
        order.with_ties || !std::ranges::includes(set_of(columns_of(order.sort)), set_of(order.keys));
    const Rel input = sorts_below ? input_of(node, order.settled_by, {}, order.sort) : node.inputs[0];
    const Strings sort =
        sort_items(order.sort) + (sorts_below ? Strings{} : settling_items(order.settled_by));
    if (!sort.empty()) clauses.push_back("ORDER BY " + joined(sort));
    if (!order.limit.sql.empty()) clauses.push_back(order.limit.sql);
    const std::string items =
        order.keys.empty() ? "*" : format("DISTINCT ON ({}) *", joined(names(order.keys)));
    return subquery(select_from(input, items, clauses), node);
  }

  static constexpr int kMaxIndent = 16;

  const Plan& plan_;
  int indent_;
  int aliases_ = 0;
  std::map<ColumnId, size_t> inlined_;  // the length of each column's expression, written out
};

}  // namespace

std::string select(const Plan& plan, const Rel& rel, const Strings& items, int indent) {
  Printer printer(plan, indent);
  return printer.select(printer.print(rel), joined(items));
}

std::string delta_name(Input input) {
  return format("{}_{}_delta", input.kind == Input::Source ? "source" : "stage", input.index + 1);
}

}  // namespace pg_trickle::delta
