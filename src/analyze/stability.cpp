// Which expressions give the same answer for the same row, once the settings are pinned.
#include "pg_trickle/analyze/rewrite.hpp"
#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/confinement.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::analyze {
namespace {

using Names = std::initializer_list<std::string_view>;

bool among(std::string_view name, Names names) { return std::ranges::find(names, name) != names.end(); }

bool starts_with_any(std::string_view name, Names prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return name.starts_with(prefix); });
}

// Built-ins that are STABLE only because of settings or of type output.
bool depends_only_on_settings(Oid function, std::string_view name) {
  // A time without a date takes today's offset.
  if (PG(get_func_rettype(function)) == TIMETZOID) return function == F_TIMETZ_TIMESTAMPTZ;
  // An input function reads "now" too.
  if (name.ends_with("_in") || name.ends_with("_recv")) return false;
  return among(name, {"anytextcat",
                      "array_to_json",
                      "array_to_string",
                      "concat",
                      "concat_ws",
                      "convert",
                      "convert_from",
                      "convert_to",
                      "date",
                      "extract",
                      "format",
                      "generate_series",
                      "in_range",
                      "length",
                      "make_timestamptz",
                      "interval_pl_timestamptz",
                      "money",
                      "numeric",
                      "overlaps",
                      "phraseto_tsquery",
                      "plainto_tsquery",
                      "quote_literal",
                      "quote_nullable",
                      "row_to_json",
                      "textanycat",
                      "time",
                      "timestamp",
                      "timestamptz",
                      "timezone",
                      "to_char",
                      "to_date",
                      "to_json",
                      "to_jsonb",
                      "to_number",
                      "to_timestamp",
                      "to_tsquery",
                      "to_tsvector",
                      "ts_headline",
                      "websearch_to_tsquery",
                      "xml",
                      "xml_is_well_formed",
                      "pg_typeof",
                      "enum_first",
                      "enum_last",
                      "enum_range"}) ||
         starts_with_any(name, {"date_", "timestamp_", "timestamptz_", "json_", "jsonb_", "ts_match_"});
}

bool reads_pinned_setting(Oid function, Node* call) {
  if ((function != F_CURRENT_SETTING_TEXT && function != F_CURRENT_SETTING_TEXT_BOOL) || !IsA(call, FuncExpr))
    return false;
  const std::vector<Node*> arguments = pg::items(castNode(FuncExpr, call)->args);
  const Const* name = !arguments.empty() && IsA(arguments[0], Const) ? constant(arguments[0]) : nullptr;
  const std::string setting = name != nullptr ? pg::lower_case(pg::text_of(name->constvalue)) : "";
  // The path is pinned as the schemas that it led to, which is not what the user would be shown.
  return is_pinned_setting(setting) && setting != "search_path";
}

// As in 'now'::text::date, which is how old servers stored current_date, and so what many schemas still have.
bool reads_time_from_constant(const CoerceViaIO& cast) {
  return IsA(cast.arg, Const) && castNode(Const, cast.arg)->consttype == TEXTOID &&
         is_builtin(cast.resulttype) && PG(TypeCategory(cast.resulttype)) == TYPCATEGORY_DATETIME;
}

// Its type does not give its fields.
bool is_anonymous_row(Node* node, int /*depth*/) {
  return (IsA(node, RowExpr) || IsA(node, Var)) && PG(exprType(node)) == RECORDOID;
}

class Checker {
 public:
  Stability result;

  void check(Node* node) {
    if (IsA(node, SQLValueFunction)) {
      const bool clock = castNode(SQLValueFunction, node)->op <= SVFOP_LOCALTIMESTAMP_N;
      note(clock ? "the current time" : "the current role or schema", clock);
    } else if (IsA(node, CoerceViaIO)) {
      const auto* cast = castNode(CoerceViaIO, node);
      if ((unstable_input(cast->resulttype) && !reads_fixed_time(*cast)) ||
          holds_object_name(pg::node(cast->arg))) {
        note(fmt::format("a cast through text to {}", PG(format_type_be(cast->resulttype))),
             reads_time_from_constant(*cast));
      }
    } else if (IsA(node, RangeTblFunction)) {
      const auto* function = castNode(RangeTblFunction, node);
      if (std::ranges::any_of(pg::oids(function->funccoltypes), unstable_input) &&
          PG(contain_mutable_functions(function->funcexpr))) {
        note("a date or time read from text");
      }
    } else if (IsA(node, TableFunc)) {
      if (std::ranges::any_of(pg::oids(castNode(TableFunc, node)->coltypes), unstable_input))
        note("a date or time read from text");
    } else if (IsA(node, TableSampleClause)) {
      note("TABLESAMPLE");
    } else if (IsA(node, Var) && castNode(Var, node)->varattno < 0) {
      note("a system column");
    } else if (pg::compat::is_json_query(node)) {
      if (PG(contain_mutable_functions(node)) || unstable_input(PG(exprType(node))))
        note("a JSON query that is not immutable");
    } else {
      check_functions(node);
    }
  }

  static bool names_object(Oid type) {
    return is_builtin(type) && type != REGCONFIGOID &&
           std::string_view(PG(format_type_be(type))).starts_with("reg");
  }

 private:
  void note(const std::string& why, bool clock = false, delta::Reason::Kind kind = delta::Reason::Other) {
    if (result.why.empty() || (result.only_clock && !clock)) result.why = {why, kind};
    result.only_clock = result.only_clock && clock;
  }

  void check_functions(Node* node) {
    for (const Oid function : functions_called_by(node)) {
      check_function(function, node);
      if (IsA(node, FuncExpr)) check_defaults(*castNode(FuncExpr, node));
      // A user's aggregate is always marked immutable, whatever it calls.
      for (const Oid support : support_functions(function)) {
        if (!is_left_volatile(support)) check_function(support, node);
      }
    }
  }

  // The planner fills them in.
  void check_defaults(const FuncExpr& call) {
    const pg::Function function(call.funcid);
    if (function->pronargdefaults == 0 || list_length(call.args) >= function->pronargs) return;
    const delta::Reason why = stability(function.defaults()).why;
    if (!why.empty()) note(why.words, false, why.kind);
  }

  void check_function(Oid function, Node* call) {
    const char volatility = PG(func_volatile(function));
    if (volatility == PROVOLATILE_IMMUTABLE || is_unaccent(function) || reads_pinned_setting(function, call))
      return;
    const std::string name = function_name(function);
    const bool pinned = volatility == PROVOLATILE_STABLE && is_builtin(function);
    if (pinned && among(name, {"now", "transaction_timestamp", "statement_timestamp"}))
      return note(name + "()", true);
    // These read their result from the text in a document.
    const bool parses = name.find("_populate_") != std::string::npos &&
                        (unstable_input(PG(exprType(call))) || pg::contains(call, is_anonymous_row));
    if (pinned && !parses && depends_only_on_settings(function, name) && !prints_object_name(call)) return;
    note(fmt::format("the {} function {}(){}", volatility == PROVOLATILE_STABLE ? "stable" : "volatile", name,
                     is_builtin(function) ? "" : ", which cannot be looked into"),
         false, is_builtin(function) ? delta::Reason::Other : delta::Reason::OpaqueFunction);
  }

  static bool holds_object_name(Node* value) {
    bool found = false;
    const auto look = [&](Oid part) { found = found || names_object(part); };
    // The type of an anonymous record does not give its fields.
    pg::walk(value, [&](Node* node, int) {
      if (IsA(node, List) || IsA(node, TargetEntry) || IsA(node, NamedArgExpr)) return true;
      for_each_type_within(PG(exprType(node)), look);
      return IsA(node, RowExpr);
    });
    return found;
  }

  static bool prints_object_name(Node* call) {
    const List* arguments = IsA(call, FuncExpr)     ? castNode(FuncExpr, call)->args
                            : IsA(call, OpExpr)     ? castNode(OpExpr, call)->args
                            : IsA(call, Aggref)     ? castNode(Aggref, call)->args
                            : IsA(call, WindowFunc) ? castNode(WindowFunc, call)->args
                                                    : NIL;
    return std::ranges::any_of(pg::items(arguments), holds_object_name);
  }
};

}  // namespace

Stability stability(Node* tree) {
  Checker checker;
  pg::walk(tree, [&](Node* node, int) {
    checker.check(node);
    return true;
  });
  return checker.result;
}

bool is_pinned_setting(const std::string& name) {
  const auto is_it = [&](const char* pinned) { return pg_strcasecmp(pinned, name.c_str()) == 0; };
  return is_it("search_path") || std::ranges::any_of(pg::kPinnedSettings, is_it);
}

bool unstable_input(Oid type) {
  bool unstable = false;
  for_each_type_within(type, [&](Oid part) {
    const Oid input = pg::CatalogRow<FormData_pg_type>(TYPEOID, part)->typinput;
    unstable = unstable || part == DATEOID || part == TIMEOID || part == TIMETZOID || part == TIMESTAMPOID ||
               part == TIMESTAMPTZOID || Checker::names_object(part) ||
               (!is_builtin(input) && PG(func_volatile(input)) != PROVOLATILE_IMMUTABLE);
  });
  return unstable;
}

bool is_unaccent(Oid function) {
  if (is_builtin(function)) return false;
  const pg::Function row(function);
  return row->prolang == ClanguageId && row.source() == "unaccent_dict";
}

const Const* constant(Node* expression) {
  if (expression == nullptr || PG(checkExprHasSubLink(expression))) return nullptr;
  Node* value = PG(eval_const_expressions(nullptr, expression));
  return IsA(value, Const) && !castNode(Const, value)->constisnull ? castNode(Const, value) : nullptr;
}

std::optional<int64> constant_integer(Node* expression) {
  const Oid type = PG(exprType(expression));
  const Const* value = type == INT2OID || type == INT4OID || type == INT8OID ? constant(expression) : nullptr;
  if (value == nullptr) return std::nullopt;
  return type == INT2OID   ? DatumGetInt16(value->constvalue)
         : type == INT4OID ? DatumGetInt32(value->constvalue)
                           : DatumGetInt64(value->constvalue);
}

std::vector<Oid> functions_called_by(Node* node) {
  List* functions = NIL;
  const auto collect = [](Oid function, void* list) {
    *static_cast<List**>(list) = lappend_oid(*static_cast<List**>(list), function);
    return false;
  };
  PG(check_functions_in_node(node, collect, &functions));
  return pg::oids(functions);
}

std::vector<Oid> support_functions(Oid function) {
  const pg::CatalogRow<FormData_pg_aggregate> row(AGGFNOID, is_builtin(function) ? InvalidOid : function);
  if (!row) return {};
  std::vector<Oid> functions{row->aggtransfn,  row->aggcombinefn,   row->aggfinalfn,
                             row->aggmtransfn, row->aggminvtransfn, row->aggmfinalfn};
  std::erase(functions, InvalidOid);
  return functions;
}

bool is_left_volatile(Oid support) {
  return !is_builtin(support) && PG(func_volatile(support)) == PROVOLATILE_VOLATILE;
}

std::vector<Node*> conjuncts(Node* condition) {
  PG(check_stack_depth());
  std::vector<Node*> parts;
  for (Node* part : pg::items(PG(make_ands_implicit(reinterpret_cast<::Expr*>(condition)))))
    std::ranges::copy(is_andclause(part) ? conjuncts(part) : std::vector{part}, std::back_inserter(parts));
  return parts;
}

std::vector<RangeTblEntry*> range_table(Node* node) {
  return pg::items<RangeTblEntry>(IsA(node, Query) ? castNode(Query, node)->rtable : NIL);
}

bool is_builtin(Oid object) { return object < FirstNormalObjectId; }

std::string function_name(Oid function) { return PG(get_func_name(function)); }

bool ignores_row_order(const Aggref& call) {
  if (call.aggorder != NIL || call.aggdistinct != NIL) return true;
  if (!is_builtin(call.aggfnoid)) return false;
  return among(function_name(call.aggfnoid),
               {"count", "min", "max", "bool_and", "bool_or", "every", "bit_and", "bit_or", "bit_xor"}) ||
         call.aggtype == INT8OID || call.aggtype == NUMERICOID || call.aggtype == MONEYOID ||
         call.aggtype == INTERVALOID || is_float_statistic(call.aggfnoid);
}

}  // namespace pg_trickle::analyze
