// What the IR needs to know about scalar types and expressions.
#pragma once

#include "pg_trickle/delta/ir.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::analyze {

struct TypeId {
  Oid type = InvalidOid;
  int32 typmod = -1;
  Oid collation = InvalidOid;
  auto operator<=>(const TypeId&) const = default;
};

TypeId type_of(Node* expression);
delta::Type describe_type(const TypeId& id);
// Whether two values that its equality cannot tell apart are the same.
bool is_exact(const TypeId& id);
// The type and those of its elements, bounds and fields, each without its domain.
void for_each_type_within(Oid type, const std::function<void(Oid)>& visit);

struct Stability {
  delta::Reason why;       // the expression can change without a write; empty if it cannot
  bool only_clock = true;  // and nothing but the transaction's time makes it so
};

// Under pinned settings. Looks into subqueries.
Stability stability(Node* tree);
bool is_pinned_setting(const std::string& name);
// Whether reading a value of this type from text can consult the clock or the catalogs.
bool unstable_input(Oid type);
// It depends only on its dictionary, as text search does.
bool is_unaccent(Oid function);
// Null unless the expression comes to a constant other than NULL.
const Const* constant(Node* expression);
std::optional<int64> constant_integer(Node* expression);
// The parts that AND joins; none for null.
std::vector<Node*> conjuncts(Node* condition);

// A call whose result never falls as one argument rises, while the others are constant; but for local times
// when the clocks change.
struct RisingCall {
  Oid function;
  std::vector<Node*> arguments;
  Node* rising;
};
std::optional<RisingCall> as_rising_call(Node* node);
// Bounds of the rising argument, with {0} for the call's value; nothing if none are known.
std::optional<std::pair<std::string, std::string>> argument_bounds(const RisingCall& call);

// The range table of a query; nothing for any other node.
std::vector<RangeTblEntry*> range_table(Node* node);
// The functions that the node itself calls, be it a call, an operator or a cast; not those of its children.
std::vector<Oid> functions_called_by(Node* node);
// Those that compute the result of a user's aggregate; none for any other function.
std::vector<Oid> support_functions(Oid function);
// VOLATILE is the default, and the server ignores it on a support function. So we take such a one to be
// immutable, and watch it as we do those that are marked so.
bool is_left_volatile(Oid support);
bool is_builtin(Oid object);
std::string function_name(Oid function);
bool ignores_row_order(const Aggref& call);
// Whether it aggregates only columns of queries above its own, as it can once a function has been inlined.
bool is_outer_only(const Aggref& call);

}  // namespace pg_trickle::analyze
