#include "pg_trickle/delta/printer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace pg_trickle::delta {
namespace {

using fmt::format;

// Conditions float up to the nearest SELECT that needs them. The planner turns EXISTS into a join only when
// the correlation stands in its outermost WHERE.
struct Block {
  std::string from;
  Strings where{};
  bool is_join = false;

  [[nodiscard]] std::string select(const std::string& items) const {
    return format("SELECT {} FROM {}{}{}", items, from, where.empty() ? "" : " WHERE ",
                  joined(where, " AND "));
  }
};

std::string as(const std::string& value, ColumnId column) { return value + " AS " + name(column); }

Strings items_of(const std::vector<Computed>& columns) {
  Strings items{"*"};
  for (const Computed& computed : columns) items.push_back(as(computed.value.sql, computed.column));
  return items;
}

std::string parenthesized(const Expr& expr) { return "(" + expr.sql + ")"; }

class Printer {
 public:
  explicit Printer(const Plan& plan) : plan_(plan) {}

  Block print(const Rel& rel) {
    return std::visit([&](const auto& op) { return this->print(op, *rel); }, rel->op);
  }

 private:
  Block subquery(const std::string& sql, const Node& node, const ColumnList& columns = {}) {
    return {format("{}({}) t{}{}", node.free.empty() ? "" : "LATERAL ", sql, ++aliases_,
                   columns.empty() ? "" : "(" + joined(names(columns)) + ")")};
  }

  // An ON clause cannot see past its own parentheses, so a correlated join needs a lateral subquery.
  std::string right_operand(const Block& right, const Node& node) {
    if (!right.is_join) return right.from;
    return node.free.empty() ? "(" + right.from + ")" : subquery(Block{right.from}.select("*"), node).from;
  }

  Block extend(const Node& node, const Strings& items) {
    Block input = print(node.inputs[0]);
    Block result = subquery(Block{input.from}.select(joined(items)), node);
    result.where = std::move(input.where);
    return result;
  }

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
    return subquery(format("SELECT {} FROM {} r", joined(items), table), node);
  }

  Block print(const Generate& rows, const Node& node) {
    return subquery(rows.select.sql, node, rows.columns);
  }

  Block print(const Filter& filter, const Node& node) {
    Block block = print(node.inputs[0]);
    block.where.push_back(parenthesized(filter.condition));
    return block;
  }

  Block print(const Map& map, const Node& node) { return extend(node, items_of(map.columns)); }

  Block print(const Shared& /*shared*/, const Node& node) { return print(node.inputs[0]); }

  Block print(const Join& /*join*/, const Node& node) {
    const Block left = print(node.inputs[0]);
    const Block right = print(node.inputs[1]);
    return {left.from + " CROSS JOIN " + right_operand(right, *node.inputs[1]), left.where + right.where,
            true};
  }

  Block print(const LeftJoin& join, const Node& node) {
    const Block left = print(node.inputs[0]);
    Block right = print(node.inputs[1]);
    for (const Expr& condition : join.on) right.where.push_back(parenthesized(condition));
    if (right.where.empty()) right.where.emplace_back("true");
    return {format("{} LEFT JOIN {} ON {}", left.from, right_operand(right, *node.inputs[1]),
                   joined(right.where, " AND ")),
            left.where, true};
  }

  std::string exists(const Rel& rel) { return "EXISTS (" + print(rel).select("") + ")"; }

  std::string value(const Lookup& lookup, const Rel& rows) {
    if (lookup.kind == Lookup::Exists) return exists(rows);
    if (lookup.kind != Lookup::Any) {
      return format("{}({})", lookup.kind == Lookup::Array ? "ARRAY" : "",
                    print(rows).select(name(lookup.result)));
    }
    std::string cases;
    for (const Expr& test : lookup.tests) {
      cases += format("WHEN {} THEN {} ", exists(filter(rows, {test})), cases.empty() ? "true" : "NULL");
    }
    return "CASE " + cases + "ELSE false END";
  }

  Block print(const Lookup& lookup, const Node& node) {
    if (lookup.kind > Lookup::Anti)
      return extend(node, {"*", as(value(lookup, node.inputs[1]), lookup.column)});
    Block block = print(node.inputs[0]);
    block.where.push_back((lookup.kind == Lookup::Anti ? "NOT " : "") + exists(node.inputs[1]));
    return block;
  }

  Block print(const ClockTest& test, const Node& node) {
    const std::string bound = print(node.inputs[1]).select(name(test.bound));
    return extend(node,
                  {"*", as(format("({}) {} ({})", test.operand.sql, test.compare, bound), test.column)});
  }

  Block print(const Union& all, const Node& node) {
    Strings selects;
    for (size_t i = 0; i < all.branches.size(); ++i) {
      Strings items = names(all.branches[i]);
      // The branches' own collations may disagree.
      for (size_t k = 0; k < items.size() && all.branches.size() > 1; ++k) {
        if (all.columns[k] < std::ssize(plan_.query.columns))
          items[k] += plan_.query.type(all.columns[k]).collate;
      }
      selects.push_back(print(node.inputs[i]).select(joined(items)));
    }
    return subquery(union_all(selects), node, all.columns);
  }

  Block print(const Aggregate& aggregate, const Node& node) {
    Strings items = names(aggregate.keys);
    for (const AggregateCall& call : aggregate.calls) items.push_back(as(call.call.sql, call.column));
    const std::string keys = aggregate.keys.empty() ? "()" : joined(names(aggregate.keys));
    return subquery(print(node.inputs[0]).select(joined(items)) + " GROUP BY " + keys, node);
  }

  Block print(const Window& window, const Node& node) {
    return subquery(print(node.inputs[0]).select(joined(items_of(window.calls))), node);
  }

  Block print(const Order& order, const Node& node) {
    Strings keys;
    for (const SortKey& key : order.sort) keys.push_back(name(key.column) + " " + key.direction);
    const std::string items =
        order.keys.empty() ? "*" : format("DISTINCT ON ({}) *", joined(names(order.keys)));
    return subquery(format("{}{}{} {}", print(node.inputs[0]).select(items), keys.empty() ? "" : " ORDER BY ",
                           joined(keys), order.limit.sql),
                    node);
  }

  const Plan& plan_;
  int aliases_ = 0;
};

}  // namespace

std::string select(const Plan& plan, const Rel& rel, const Strings& items) {
  return Printer(plan).print(rel).select(joined(items));
}

std::string delta_name(Input input) {
  return format("{}_{}_delta", input.kind == Input::Source ? "source" : "stage", input.index + 1);
}

Strings names(const ColumnList& columns, const std::string& suffix) {
  Strings result;
  for (const ColumnId column : columns) result.push_back(name(column) + suffix);
  return result;
}

std::string joined(const Strings& parts, const char* separator) {
  return fmt::to_string(fmt::join(parts, separator));
}

Strings operator+(Strings left, const Strings& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

std::string union_all(const Strings& selects) { return joined(selects, "\nUNION ALL "); }

Strings locate(Locator::Kind kind, Strings columns) {
  if (kind == Locator::Columns) return columns;
  if (columns.empty()) return {"(0::bigint)"};
  // An index's expression must fit in a catalog row. A hash only finds candidates, so some columns will do.
  constexpr size_t kMaxHashedColumns = 256;
  columns.resize(std::min(columns.size(), kMaxHashedColumns));
  constexpr std::ptrdiff_t kMaxArguments = 100;
  const char* function = kind == Locator::KeyHash ? "key_hash" : "row_hash";
  do {
    const auto end = columns.begin() + std::min(kMaxArguments, std::ssize(columns));
    const std::string hash =
        format("pgtrickle_store.{}({})", function, fmt::join(columns.begin(), end, ", "));
    columns.erase(columns.begin(), end);
    columns.push_back(hash);
  } while (columns.size() > 1);
  return columns;
}

}  // namespace pg_trickle::delta
