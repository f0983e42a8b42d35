#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::pg {
namespace {

// Carries an exception around the server's frames.
template <class Result>
struct Callback {
  const std::function<Result(Node*)>& body;
  std::exception_ptr failure{};

  static Result invoke(Node* node, void* context) {
    auto& self = *static_cast<Callback*>(context);
    try {
      if (node != nullptr && !self.failure) return self.body(node);
    } catch (...) {
      self.failure = std::current_exception();
    }
    return {};
  }
  template <class Signature>
  static Signature as() {
    return reinterpret_cast<Signature>(reinterpret_cast<void (*)()>(&invoke));
  }
  void rethrow() const {
    if (failure) std::rethrow_exception(failure);
  }
};

void walk_from(Node* node, int depth, const std::function<bool(Node*, int)>& visit) {
  if (!visit(node, depth)) return;
  const std::function<bool(Node*)> descend = [&](Node* child) {
    walk_from(child, depth + (IsA(child, Query) ? 1 : 0), visit);
    return false;
  };
  Callback<bool> callback{descend};
  const auto walker = Callback<bool>::as<compat::Walker>();
  if (IsA(node, Query)) {
    PG(query_tree_walker(castNode(Query, node), walker, &callback, QTW_IGNORE_JOINALIASES));
  } else {
    PG(expression_tree_walker(node, walker, &callback));
  }
  callback.rethrow();
}

}  // namespace

void walk(Node* root, const std::function<bool(Node*, int)>& visit) {
  if (root != nullptr) walk_from(root, 0, visit);
}

void walk_raw(Node* root, const std::function<void(Node*)>& visit) {
  visit(root);
  const std::function<bool(Node*)> descend = [&](Node* child) {
    walk_raw(child, visit);
    return false;
  };
  Callback<bool> callback{descend};
  PG(raw_expression_tree_walker(root, Callback<bool>::as<compat::Walker>(), &callback));
  callback.rethrow();
}

Node* replace_children(Node* parent, const std::function<Node*(Node*)>& replace) {
  Callback<Node*> callback{replace};
  const auto mutator = Callback<Node*>::as<compat::Mutator>();
  Node* result =
      IsA(parent, Query)
          ? node(PG(query_tree_mutator(castNode(Query, parent), mutator, &callback, QTW_IGNORE_JOINALIASES)))
          : PG(expression_tree_mutator(parent, mutator, &callback));
  callback.rethrow();
  return result;
}

bool contains(Node* root, const std::function<bool(Node*, int)>& test) {
  bool found = false;
  walk(root, [&](Node* node, int depth) {
    found = found || test(node, depth);
    return !found;
  });
  return found;
}

std::vector<Oid> relations_in(Node* root) {
  std::vector<Oid> found;
  walk(root, [&](Node* node, int) {
    for (const auto* entry : items<RangeTblEntry>(IsA(node, Query) ? castNode(Query, node)->rtable : NIL)) {
      if (entry->rtekind == RTE_RELATION) found.push_back(entry->relid);
    }
    return true;
  });
  return found;
}

Node* reference_to(int entry) {
  RangeTblRef* reference = PG(makeNode(RangeTblRef));
  reference->rtindex = entry;
  return node(reference);
}

Node* conjunction_of(const std::vector<Node*>& conditions) {
  List* all = list_of(conditions);
  return all == NIL ? nullptr : node(PG(make_ands_explicit(all)));
}

bool lacks_collation(Node* value) {
  return PG(exprCollation(value) == InvalidOid && type_is_collatable(exprType(value)));
}

Node* only_when(Node* condition, Node* value) {
  CaseWhen* branch = makeNode(CaseWhen);
  branch->expr = reinterpret_cast<Expr*>(condition);
  branch->result = reinterpret_cast<Expr*>(value);
  CaseExpr* choice = makeNode(CaseExpr);
  choice->casetype = exprType(value);
  choice->casecollid = exprCollation(value);
  choice->args = lappend(NIL, branch);
  choice->defresult = &makeNullConst(choice->casetype, -1, choice->casecollid)->xpr;
  return node(choice);
}

Node* unless_null(const List* required, Node* value) {
  List* tests = NIL;
  for (int i = 0; i < list_length(required); ++i) {
    NullTest* test = makeNode(NullTest);
    test->arg = static_cast<Expr*>(list_nth(required, i));
    test->nulltesttype = IS_NOT_NULL;
    tests = lappend(tests, test);
  }
  return tests != NIL ? only_when(node(make_ands_explicit(tests)), value) : value;
}

void scan(Oid relid, Oid index, const std::vector<Oid>& key, Snapshot snapshot,
          const std::function<void(Relation, HeapTuple)>& visit, int64 limit, ScanDirection direction) {
  std::vector<ScanKeyData> keys(key.size());
  for (size_t i = 0; i < key.size(); ++i) {
    const AttrNumber column = index != InvalidOid
                                  ? CatalogRow<FormData_pg_index>(INDEXRELID, index)->indkey.values[i]
                                  : static_cast<AttrNumber>(i + 1);
    PG(ScanKeyInit(&keys[i], column, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(key[i])));
  }
  Relation relation = PG(table_open(relid, AccessShareLock));
  // An MVCC scan would take predicate locks, on which the application's transactions could fail.
  const bool filter = snapshot != nullptr && IsMVCCSnapshot(snapshot) && IsolationIsSerializable();
  SysScanDesc rows =
      PG(systable_beginscan(relation, index, index != InvalidOid, filter ? SnapshotAny : snapshot,
                            static_cast<int>(keys.size()), keys.data()));
  const auto next = [&] {
    return rows->irel != nullptr ? systable_getnext_ordered(rows, direction) : systable_getnext(rows);
  };
  while (HeapTuple tuple = limit > 0 ? call(next) : nullptr) {
    if (filter && !PG(table_tuple_satisfies_snapshot(relation, rows->slot, snapshot))) continue;
    visit(relation, tuple);
    --limit;
  }
  PG(systable_endscan(rows));
  PG(table_close(relation, AccessShareLock));
}

Value field_of(Relation relation, HeapTuple row, int number) {
  bool null = false;
  const Datum value = PG(heap_getattr(row, number, relation->rd_att, &null));
  return null ? Value() : value;
}

Node* tree_in(Value column) {
  return column ? node(PG(stringToNode(TextDatumGetCString(*column)))) : nullptr;
}

Query* rule_of(Oid view) {
  Node* action = nullptr;
  scan(RewriteRelationId, RewriteRelRulenameIndexId, {view}, nullptr, [&](Relation rules, HeapTuple rule) {
    if (form<FormData_pg_rewrite>(rule)->ev_type == '0' + CMD_SELECT)
      action = tree_in(field_of(rules, rule, Anum_pg_rewrite_ev_action));
  });
  return action != nullptr ? linitial_node(Query, castNode(List, action)) : nullptr;
}

std::vector<Node*> checks_of_domain(Oid type) {
  std::vector<Node*> found;
  scan(ConstraintRelationId, ConstraintTypidIndexId, {type}, nullptr, [&](Relation checks, HeapTuple check) {
    found.push_back(tree_in(field_of(checks, check, Anum_pg_constraint_conbin)));
  });
  return found;
}

}  // namespace pg_trickle::pg
