// SQL functions are read through, so that they are judged by their bodies and their tables become sources.
#include "pg_trickle/analyze/rewrite.hpp"
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/pg/rows.hpp"

extern "C" {
#include <executor/functions.h>
#include <parser/parse_collate.h>
}

namespace pg_trickle::analyze {
namespace {

// An argument is repeated wherever the body uses it, so nested calls can double at each level.
constexpr int kMaxInlinedNodes = 20000;

bool is_whole_row(Node* node, int /*depth*/) { return IsA(node, Var) && castNode(Var, node)->varattno == 0; }

bool has_query(Node* tree) {
  return pg::contains(tree, [](Node* node, int) { return IsA(node, Query); });
}

// A body in text is read anew for each statement, and with it a literal such as 'today'.
bool has_clock_literal(const pg::Function& function, Query* body) {
  if (function.field(Anum_pg_proc_prosqlbody)) return false;
  std::set<int> times;
  pg::walk(pg::node(body), [&](Node* node, int) {
    if (IsA(node, Const) && unstable_input(castNode(Const, node)->consttype))
      times.insert(castNode(Const, node)->location);
    return true;
  });
  if (times.empty()) return false;
  const std::string source = function.source();
  bool found = false;
  pg::walk_raw(linitial_node(RawStmt, PG(pg_parse_query(source.c_str())))->stmt, [&](Node* node) {
    const A_Const* literal = IsA(node, A_Const) ? castNode(A_Const, node) : nullptr;
    found = found || (literal != nullptr && times.contains(literal->location) && !literal->isnull &&
                      IsA(&literal->val, String) && !word_of_clock(literal->val.sval.sval).empty());
  });
  return found;
}

// Changes when a name in the body comes to mean something else, but not with names that it does not use.
uint64 meaning_of(Query* body) {
  Node* nameless = pg::node(pg::copy(body));
  pg::walk(nameless, [](Node* node, int) {
    for (RangeTblEntry* entry : range_table(node)) {
      entry->eref = nullptr;
      entry->joinaliasvars = entry->joinleftcols = entry->joinrightcols = NIL;
    }
    return true;
  });
  return pg::text_hash(PG(nodeToString(nameless)));
}

// A parameter has its type's collation, and only implicitly. No clause says that, but a value that is read
// from its text has it.
Node* as_parameter(Node* argument) {
  const TypeId type = type_of(argument);
  if (type.collation == InvalidOid
          ? !PG(type_is_collatable(type.type))
          : type.collation == PG(get_typcollation(type.type)) &&
                !pg::contains(argument, [](Node* node, int) { return IsA(node, CollateExpr); }))
    return argument;
  Node* text = converted(argument, TEXTOID);
  Node* value = converted(pg::call([&] {
                            const auto call = [](Oid function, Oid result, void* of) {
                              return makeFuncExpr(function, result, lappend(NIL, of), InvalidOid, InvalidOid,
                                                  COERCE_EXPLICIT_CALL);
                            };
                            return pg::node(call(F_TEXTIN, TEXTOID, call(F_TEXTOUT, CSTRINGOID, text)));
                          }),
                          type.type);
  PG(assign_expr_collations(make_parsestate(nullptr), value));
  return value;
}

bool is_lone_expression(const Query& body) {
  return body.rtable == NIL && body.cteList == NIL && body.jointree->quals == nullptr && !body.hasAggs &&
         !body.hasWindowFuncs && !body.hasTargetSRFs && body.groupClause == NIL && body.groupingSets == NIL &&
         body.havingQual == nullptr && body.limitCount == nullptr && body.limitOffset == nullptr;
}

// A function gives its query's first row. Null if no subquery does that.
Node* as_expression(Query* body) {
  if (body->targetList == NIL || ExecCleanTargetListLength(body->targetList) != 1) return nullptr;
  if (is_lone_expression(*body)) return pg::node(linitial_node(TargetEntry, body->targetList)->expr);
  const Const* limit = constant(body->limitCount);
  if (body->limitCount != nullptr && (limit == nullptr || DatumGetInt64(limit->constvalue) < 1))
    return nullptr;
  return pg::call([&] {
    if (!body->hasAggs || body->groupClause != NIL || body->groupingSets != NIL || body->hasTargetSRFs) {
      body->limitCount = pg::node(
          makeConst(INT8OID, -1, InvalidOid, sizeof(int64), Int64GetDatum(1), false, FLOAT8PASSBYVAL));
      body->limitOption = LIMIT_OPTION_COUNT;
    }
    SubLink* link = makeNode(SubLink);
    link->subLinkType = EXPR_SUBLINK;
    link->subselect = pg::node(body);
    return pg::node(link);
  });
}

Node* with_arguments(Node* tree, const List* arguments, int depth) {
  if (IsA(tree, Param) && castNode(Param, tree)->paramkind == PARAM_EXTERN) {
    Node* value = pg::copy(pg::items(arguments).at(castNode(Param, tree)->paramid - 1));
    PG(IncrementVarSublevelsUp(value, depth, 0));
    return value;
  }
  return pg::replace_children(tree, [&](Node* child) {
    return with_arguments(child, arguments, depth + (IsA(tree, Query) ? 1 : 0));
  });
}

// A function's columns have the collations that it declares, whatever those of its body are.
bool has_collations_of(RangeTblEntry* function, const Query& rows) {
  List* columns = NIL;
  PG(pg::compat::expand_entry(function, nullptr, &columns));
  return std::ranges::all_of(pg::items(columns), [&](Node* column) {
    const TargetEntry* entry =
        IsA(column, Var) ? PG(get_tle_by_resno(rows.targetList, castNode(Var, column)->varattno)) : nullptr;
    return entry == nullptr || PG(exprCollation(pg::node(entry->expr)) == exprCollation(column));
  });
}

class Inliner {
 public:
  explicit Inliner(Dependencies& implicit) : implicit_(implicit) {}

  Node* visit(Node* tree) {
    const auto descend = [&](Node* parent) {
      return pg::replace_children(parent, [&](Node* child) { return visit(child); });
    };
    if (IsA(tree, RangeTblFunction)) {
      RangeTblFunction* function = pg::copy(castNode(RangeTblFunction, tree));
      function->funcexpr = descend(function->funcexpr);
      return pg::node(function);
    }
    if (IsA(tree, Query)) PG(pg::compat::flatten_grouping(castNode(Query, tree)));
    const Query* outer = std::exchange(query_, IsA(tree, Query) ? castNode(Query, tree) : query_);
    Node* node = descend(tree);
    query_ = outer;
    if (IsA(node, FuncExpr))
      return inline_call(castNode(FuncExpr, node), takes_computed_key(castNode(FuncExpr, tree)));
    // A subquery's rows would not have the function's type.
    if (IsA(node, Query) && !pg::contains(node, is_whole_row)) {
      for (RangeTblEntry* entry : range_table(node)) inline_rows(entry);
    }
    return node;
  }

 private:
  // The body with its views expanded, or null if the call must stay. Puts the call's arguments in order.
  Query* body_of(FuncExpr* call) {
    if (is_builtin(call->funcid) || std::ranges::count(open_, call->funcid) > 0 || nodes_ > kMaxInlinedNodes)
      return nullptr;
    const pg::Function function(call->funcid);
    const auto is_own = [](Oid collation) {
      return collation != InvalidOid && collation != DEFAULT_COLLATION_OID;
    };
    if (function->prolang != SQLlanguageId || function->prosecdef || function->prorettype == VOIDOID ||
        !function.settings().empty() || is_own(call->inputcollid) ||
        !PG(pg::compat::may_execute(call->funcid, GetUserId())))
      return nullptr;
    call->args = PG(expand_function_arguments(call->args, false, call->funcresulttype, function.tuple()));
    Query* body =
        PG(contain_volatile_functions(pg::node(call->args))) ? nullptr : parsed_body(function, call);
    if (body == nullptr || body->commandType != CMD_SELECT || body->hasModifyingCTE ||
        has_clock_literal(function, body))
      return nullptr;
    PG(AcquireRewriteLocks(body, true, false));
    Query* expanded = linitial_node(Query, PG(QueryRewrite(pg::copy(body))));
    bool reads = false;
    bool followed = true;
    for_each_table(expanded, [&](Query* /*reader*/, RangeTblEntry* entry) {
      reads = true;
      followed = followed && PG(pg_class_aclcheck(entry->relid, GetUserId(), ACL_TRIGGER)) == ACLCHECK_OK;
    });
    // An index may be on the immutable call. And a check would run the function's own float aggregates.
    if (!followed || (!reads && function->provolatile == PROVOLATILE_IMMUTABLE) ||
        with_exact_floats(expanded) != expanded)
      return nullptr;
    note_dependencies(pg::node(body));
    implicit_.versions[{Dependency::Function, call->funcid, call->funcid}] += meaning_of(body);
    std::vector<Node*> arguments = pg::items(call->args);
    std::ranges::transform(arguments, arguments.begin(), as_parameter);
    call->args = pg::list_of(arguments);
    return expanded;
  }

  // A body in text records none.
  void note_dependencies(Node* body) {
    pg::walk(body, [&](Node* node, int) {
      if (IsA(node, Var) || IsA(node, Const) || IsA(node, CoerceToDomain))
        implicit_.add_type(PG(exprType(node)));
      return true;
    });
    for (const Oid relid : pg::relations_in(body)) implicit_.add_relation(relid);
  }

  Node* visit_body(Oid function, Node* body) {
    pg::walk(body, [&](Node*, int) { return ++nodes_ > 0; });
    open_.push_back(function);
    Node* result = visit(body);
    open_.pop_back();
    return result;
  }

  // The server lets a subquery use the columns that its query groups by, but not the expressions.
  [[nodiscard]] bool takes_computed_key(const FuncExpr* call) const {
    if (is_builtin(call->funcid)) return false;
    return std::ranges::any_of(pg::items<SortGroupClause>(query_->groupClause), [&](SortGroupClause* group) {
      const Node* key = PG(get_sortgroupclause_expr(group, query_->targetList));
      return !IsA(key, Var) &&
             pg::contains(pg::node(call->args), [&](Node* node, int) { return PG(equal(node, key)); });
    });
  }

  Node* inline_call(FuncExpr* original, bool has_computed_key) {
    FuncExpr* call = is_builtin(original->funcid) || original->funcretset ? nullptr : pg::copy(original);
    Query* body = call != nullptr ? body_of(call) : nullptr;
    Node* value = body != nullptr ? as_expression(body) : nullptr;
    if (value == nullptr) return pg::node(original);
    const bool nested = has_query(value);
    const bool immovable =
        (nested && has_computed_key) || PG(expression_returns_set(pg::node(call->args))) ||
        pg::contains(pg::node(call->args), [&](Node* node, int) {
          return IsA(node, CaseTestExpr) ||
                 (nested && (IsA(node, Aggref) || IsA(node, WindowFunc) || IsA(node, GroupingFunc)));
        });
    const Oid type = PG(exprType(value));
    if (immovable || type == RECORDOID ||
        (type != call->funcresulttype && PG(type_is_rowtype(call->funcresulttype))))
      return pg::node(original);
    value = with_arguments(value, call->args, 0);
    value = PG(coerce_to_target_type(nullptr, value, exprType(value), call->funcresulttype, -1,
                                     COERCION_ASSIGNMENT, COERCE_EXPLICIT_CAST, -1));
    if (value == nullptr || PG(exprCollation(value)) != call->funccollid) return pg::node(original);
    return visit_body(call->funcid,
                      PG(func_strict(call->funcid) ? pg::unless_null(call->args, value) : value));
  }

  // By the planner's own rules for a function in FROM.
  void inline_rows(RangeTblEntry* entry) {
    if (entry->rtekind != RTE_FUNCTION || list_length(entry->functions) != 1) return;
    RangeTblEntry* copy = pg::copy(entry);
    Node* call = linitial_node(RangeTblFunction, copy->functions)->funcexpr;
    if (!IsA(call, FuncExpr) || !castNode(FuncExpr, call)->funcretset ||
        body_of(castNode(FuncExpr, call)) == nullptr)
      return;
    Query* rows = pg::call([&] {
      PlannerInfo* planner = makeNode(PlannerInfo);
      planner->glob = makeNode(PlannerGlobal);
      return inline_set_returning_function(planner, copy);
    });
    if (rows == nullptr || !has_collations_of(entry, *rows)) return;
    entry->subquery = castNode(Query, visit_body(castNode(FuncExpr, call)->funcid, pg::node(rows)));
    entry->rtekind = RTE_SUBQUERY;
    entry->functions = NIL;
  }

  Dependencies& implicit_;
  std::vector<Oid> open_;  // the functions whose bodies are being visited
  int nodes_ = 0;
  const Query* query_ = nullptr;  // the innermost
};

}  // namespace

Query* parsed_body(const pg::Function& function, FuncExpr* call) {
  if (Node* body = function.parsed_source()) {
    const List* statements =
        IsA(body, List) ? static_cast<List*>(linitial(castNode(List, body))) : PG(lappend(NIL, body));
    return list_length(statements) == 1 ? linitial_node(Query, statements) : nullptr;
  }
  const std::string text = function.source();
  return pg::call([&]() -> Query* {
    const char* source = pstrdup(text.c_str());
    const List* statements = pg_parse_query(source);
    if (list_length(statements) != 1 || !IsA(linitial_node(RawStmt, statements)->stmt, SelectStmt))
      return nullptr;
    ParseState* parser = make_parsestate(nullptr);
    parser->p_sourcetext = source;
    sql_fn_parser_setup(parser,
                        prepare_sql_fn_parse_info(function.tuple(), pg::node(call), call->inputcollid));
    return transformTopLevelStmt(parser, linitial_node(RawStmt, statements));
  });
}

Query* with_functions_inlined(Query* query, Dependencies& implicit) {
  return castNode(Query, Inliner(implicit).visit(pg::node(query)));
}

}  // namespace pg_trickle::analyze
