// The functions behind a node of an expression.
#pragma once

#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::analyze {

// By the node itself, be it a call, an operator or a cast; not by its children.
inline std::vector<Oid> functions_called_by(Node* node) {
  List* functions = NIL;
  const auto collect = [](Oid function, void* list) {
    *static_cast<List**>(list) = lappend_oid(*static_cast<List**>(list), function);
    return false;
  };
  PG(check_functions_in_node(node, collect, &functions));
  return pg::oids(functions);
}

}  // namespace pg_trickle::analyze
