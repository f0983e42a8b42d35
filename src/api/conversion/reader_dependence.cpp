// Whether a view gives every reader the same.
//
// A view's tables are read with its owner's rights, but its expressions are evaluated in the reader's
// session: under that role, and under those settings. A label of IMMUTABLE is not believed, since wrapping
// current_setting() in one is a common trick. So the bodies of functions are read, at any depth.
#include "pg_trickle/api/conversion/checks.hpp"

#include "pg_trickle/analyze/rewrite.hpp"
#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/api/conversion/body_words.hpp"
#include "pg_trickle/api/conversion/settings_used.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"

extern "C" {
#include <commands/proclang.h>
}

namespace pg_trickle::api {
namespace {

using fmt::format;

// A role that may read the view, or one above it, and may not execute the function; empty if there is none.
std::string reader_without(Oid function, Oid view) {
  if (PG(pg::compat::may_execute(function, ACL_ID_PUBLIC))) return "";
  const pg::RunAs caller(GetUserId());
  const pg::TextRows roles = pg::select_latest(format(R"(
    WITH RECURSIVE views(oid) AS (
      SELECT {}::oid UNION
      SELECT ev_class FROM views JOIN pg_depend ON refobjid = views.oid JOIN pg_rewrite r ON r.oid = objid
      WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass
        AND EXISTS (SELECT FROM pg_class WHERE oid = ev_class AND relkind = 'v'))
    SELECT rolname FROM views, (SELECT rolname FROM pg_roles WHERE rolname !~ '^pg_' UNION ALL SELECT 'public') roles
    WHERE has_any_column_privilege(rolname, views.oid, 'SELECT') AND NOT has_function_privilege(rolname, {}::oid, 'EXECUTE')
    LIMIT 1)",
                                                      view, function));
  return roles.empty() ? "" : roles[0][0];
}

// The values that an expression works on, without an aggregate's order and filter.
std::vector<Node*> operands_of(Node* parent) {
  std::vector<Node*> operands;
  Node* root = IsA(parent, Aggref) ? pg::node(castNode(Aggref, parent)->args) : parent;
  pg::walk(root, [&](Node* node, int) {
    if (IsA(node, TargetEntry)) return !castNode(TargetEntry, node)->resjunk;
    if (node == root || IsA(node, List)) return true;
    operands.push_back(node);
    return false;
  });
  return operands;
}

std::map<std::string, Oid> parameters_of(const pg::Function& function) {
  Oid* types = nullptr;
  char** names = nullptr;
  char* modes = nullptr;
  const int count = PG(get_func_arg_info(function.tuple(), &types, &names, &modes));
  std::map<std::string, Oid> parameters;
  for (int i = 0; i < count && names != nullptr; ++i) {
    if (*names[i] != '\0') parameters[names[i]] = types[i];
  }
  return parameters;
}

bool looks_like_date(const std::string& literal) {
  return !literal.empty() && std::isdigit(static_cast<unsigned char>(literal[0])) != 0 &&
         std::ranges::count_if(literal, [](char c) { return c == '/' || c == '-' || c == '.'; }) >= 2;
}

// Whether a call by its name, with this literal for a second argument, needs judging as a call of this
// overload.
bool is_candidate(Oid function, const std::optional<std::string>& literal) {
  if (!analyze::is_builtin(function)) return true;
  const pg::Function row(function);
  const std::span<const Oid> parameters(row->proargtypes.values, row->pronargs);
  // A pattern for a number has a place for a digit.
  if (literal && std::string_view(NameStr(row->proname)) == "to_char" &&
      PG(TypeCategory(parameters[0])) == TYPCATEGORY_NUMERIC)
    return literal->find_first_of("09") != std::string::npos;
  // These are covered by the types that a body names.
  return std::ranges::none_of(
      parameters, [](Oid type) { return type == TIMESTAMPTZOID || type == TIMETZOID || type == MONEYOID; });
}

class ReaderCheck {
 public:
  explicit ReaderCheck(Oid view) : view_(view) { visit_view(view); }

 private:
  [[noreturn]] void refuse(const std::string& why, const std::string& cure = "") const {
    const std::string subject =
        open_.empty() ? "It" : format("It calls {}, which", PG(format_procedure(open_.front())));
    throw pg::Error(
        ERRCODE_FEATURE_NOT_SUPPORTED,
        format("cannot convert {} because its rows can depend on who reads it", pg::relation_name(view_)),
        format("{} {}.", subject, why),
        cure +
            "A stream table holds its owner's rows. You can create one for the part that is the same for "
            "everyone, and have the view select from it.");
  }

  void require_fixed(const SettingNames& names, const std::string& use) const {
    for (const std::string& name : names) {
      if (name == kTheSession) refuse(format("uses {}, which can depend on the reader's session", use));
      if (fixed_.contains(pg::lower_case(name))) continue;
      refuse(format("uses {}, which can depend on the reader's {}", use, name),
             name == "timezone_abbreviations" ? "Name the zone in full, as in 'Asia/Kolkata'. "
             : !open_.empty()                 ? format("Give the function a SET {} clause. ", name)
             : name == "TimeZone" ? "Name a zone, as in at AT TIME ZONE 'UTC', and give intervals in hours. "
                                  : "");
    }
  }

  void visit_view(Oid oid) {
    if (!views_.insert(oid).second) return;
    const pg::OpenRelation view(oid, AccessShareLock);
    if (RelationHasSecurityInvoker(view.get()))
      refuse(format("rests on the security_invoker view {}", pg::relation_name(oid)));
    const Oid outer = std::exchange(owner_, view->rd_rel->relowner);
    visit(pg::node(stored_query(oid)));
    owner_ = outer;
  }

  void visit_relation(Oid relid) {
    if (!open_.empty()) refuse(format("reads {} with its caller's rights", pg::relation_name(relid)));
    if (PG(get_rel_relkind(relid)) == RELKIND_VIEW) return visit_view(relid);
    if (PG(check_enable_rls(relid, owner_, true)) == RLS_ENABLED)
      refuse(format("reads {0}. Row security applies to {0}", pg::relation_name(relid)));
  }

  void visit_query(Query* query) {
    for (const RangeTblEntry* entry : pg::items<RangeTblEntry>(query->rtable)) {
      if (entry->rtekind == RTE_RELATION) visit_relation(entry->relid);
    }
    for (const WindowClause* window : pg::items<WindowClause>(query->windowClause)) {
      for (const auto& [function, offset] : {std::pair(window->startInRangeFunc, window->startOffset),
                                             std::pair(window->endInRangeFunc, window->endOffset)}) {
        if (function == F_IN_RANGE_TIMESTAMPTZ_TIMESTAMPTZ_INTERVAL_BOOL_BOOL)
          require_fixed(settings_to_add(offset), "a RANGE frame");
      }
    }
    levels_.push_back(query);
    pg::walk(pg::node(query), [&](Node* node, int) { return node == pg::node(query) || enter(node); });
    levels_.pop_back();
  }

  void visit(Node* tree) {
    PG(check_stack_depth());
    pg::walk(tree, [&](Node* node, int) { return enter(node); });
  }

  // False if the node's children have been seen to.
  bool enter(Node* node) {
    if (IsA(node, Query)) {
      visit_query(castNode(Query, node));
      return false;
    }
    if (Node* date = date_in_round_trip(node)) {
      visit(date);
      return false;
    }
    if (IsA(node, RangeTblFunction) && castNode(RangeTblFunction, node)->funccoltypes != NIL)
      record_fields_ = pg::oids(castNode(RangeTblFunction, node)->funccoltypes);
    if (IsA(node, SQLValueFunction)) {
      visit_keyword(castNode(SQLValueFunction, node)->op);
    } else if (IsA(node, CoerceViaIO)) {
      require_fixed(settings_to_convert(types_of(operands_of(node)), Form::Printed), "a cast to text");
      require_fixed(settings_to_convert({PG(exprType(node))}, Form::Parsed), "a cast from text");
    } else if (IsA(node, CoerceToDomain)) {
      visit_domain(castNode(CoerceToDomain, node)->resulttype);
    } else if (IsA(node, XmlExpr)) {
      const std::vector<Oid> types = types_of(operands_of(node));
      require_fixed(std::ranges::count(types, BYTEAOID) > 0 ? SettingNames{"xmlbinary"}
                                                            : settings_to_convert(types, Form::Json),
                    "an XML expression");
    } else if (IsA(node, TableFunc)) {
      require_fixed(settings_to_convert(pg::oids(castNode(TableFunc, node)->coltypes), Form::Parsed),
                    "a column read from a document");
    } else if (pg::compat::is_json_query(node)) {
      require_fixed(settings_to_convert({PG(exprType(node))}, Form::Parsed), "a JSON query");
      if (PG(contain_mutable_functions(node))) require_fixed({"TimeZone"}, "a JSON query");
    } else if (pg::compat::is_json_construct(node)) {
      require_fixed(settings_to_convert(types_of(operands_of(node)), Form::Json), "a JSON constructor");
    }
    for (const Oid function :
         IsA(node, CoerceViaIO) ? std::vector<Oid>{} : analyze::functions_called_by(node)) {
      const std::vector<Node*> arguments = operands_of(node);
      const Oid result = PG(exprType(node));
      visit_call({function, arguments, types_of(arguments),
                  result == RECORDOID ? std::exchange(record_fields_, {RECORDOID}) : std::vector{result}},
                 IsA(node, FuncExpr) ? castNode(FuncExpr, node) : nullptr);
    }
    return true;
  }

  void visit_domain(Oid type) {
    if (PG(get_typtype(type)) != TYPTYPE_DOMAIN || !domains_.emplace(type, fixed_).second) return;
    for (Node* check : pg::checks_of_domain(type)) visit(check);
    visit_domain(pg::CatalogRow<FormData_pg_type>(TYPEOID, type)->typbasetype);
  }

  void visit_keyword(SQLValueFunctionOp keyword) const {
    if (keyword == SVFOP_CURRENT_TIMESTAMP || keyword == SVFOP_CURRENT_TIMESTAMP_N ||
        keyword == SVFOP_CURRENT_CATALOG)
      return;
    if (keyword > SVFOP_LOCALTIMESTAMP_N) refuse("uses the current user or schema");
    require_fixed({"TimeZone"}, "the local date or time");
  }

  // With an anonymous record's fields in its place, where they are known.
  [[nodiscard]] std::vector<Oid> types_of(const std::vector<Node*>& values) const {
    std::vector<Oid> types;
    for (Node* value : values) {
      const Oid type = PG(exprType(value));
      List* fields = IsA(value, RowExpr) ? castNode(RowExpr, value)->args : NIL;
      if (const Var* row = IsA(value, Var) ? castNode(Var, value) : nullptr;
          row != nullptr && row->varattno == 0 && type == RECORDOID) {
        const Query* level = levels_.at(levels_.size() - 1 - row->varlevelsup);
        PG(pg::compat::expand_entry(rt_fetch(row->varno, level->rtable), nullptr, &fields));
      }
      std::ranges::copy(fields != NIL ? types_of(pg::items(fields)) : std::vector{type},
                        std::back_inserter(types));
    }
    return types;
  }

  // `written` is null unless the function is called by its name.
  void visit_call(Call call, FuncExpr* written) {
    const pg::Function function(call.function);
    const std::string name = PG(format_procedure(call.function));
    if (const std::string role = reader_without(call.function, view_); !role.empty())
      refuse(format("calls {}, which its reader {} may not execute", name, role));
    const std::string source = function.source();
    // Another name for one of the server's.
    if (!analyze::is_builtin(call.function) && function->prolang == INTERNALlanguageId &&
        function->prokind != PROKIND_AGGREGATE)
      call.function = PG(fmgr_internal_function(source.c_str()));
    if (analyze::is_builtin(call.function)) return require_fixed(settings_used(call), name);
    if (analyze::is_unaccent(call.function)) return;
    if (function->provolatile != PROVOLATILE_IMMUTABLE)
      refuse(format("calls {}, which is not IMMUTABLE", name));
    if (function->prolang == ClanguageId || !calls_.emplace(call.function, call.inputs, fixed_).second)
      return;
    if (const pg::CatalogRow<FormData_pg_aggregate> aggregate(AGGFNOID, call.function); aggregate) {
      for (const Oid support : {aggregate->aggtransfn, aggregate->aggfinalfn, aggregate->aggcombinefn,
                                aggregate->aggmtransfn, aggregate->aggminvtransfn, aggregate->aggmfinalfn}) {
        if (support != InvalidOid) visit_call({support, {}, call.inputs, call.outputs}, nullptr);
      }
      return;
    }
    open_.push_back(call.function);
    visit(function.defaults());
    const SettingNames outer = fixed_;
    const pg::LocalSettings settings;
    for (const auto& [setting, value] : function.settings()) {
      fixed_.insert(setting);
      if (setting == "search_path") settings.set("search_path", value);
    }
    visit_body(function, call, written, source);
    fixed_ = outer;
    open_.pop_back();
  }

  void visit_body(const pg::Function& function, const Call& call, FuncExpr* written,
                  const std::string& source) {
    const std::span<const Oid> parameters(function->proargtypes.values, function->pronargs);
    const bool is_sql = function->prolang == SQLlanguageId;
    const bool is_polymorphic =
        std::ranges::any_of(parameters, [](Oid type) { return IsPolymorphicType(type); });
    if (written == nullptr && !is_polymorphic) {
      written = PG(makeFuncExpr(call.function, function->prorettype, NIL, InvalidOid, InvalidOid,
                                COERCE_EXPLICIT_CALL));
    }
    if (Query* body = is_sql && written != nullptr ? parse_body(function, written) : nullptr) {
      if (!source.empty()) visit_literals(body, BodyWords(source));
      return visit(pg::node(body));
    }
    const bool is_plpgsql = function->prolang == PG(get_language_oid("plpgsql", true));
    if (source.empty() || (!is_sql && !is_plpgsql)) refuse("cannot be looked into");
    std::vector<Oid> types = is_polymorphic ? call.inputs : std::vector<Oid>{};
    std::ranges::copy(parameters, std::back_inserter(types));
    types.push_back(function->prorettype);
    visit_words(BodyWords(source, parameters_of(function)), types);
  }

  // Those of a body in text are read anew in each session.
  void visit_literals(Query* body, const BodyWords& text) const {
    pg::walk(pg::node(body), [&](Node* node, int) {
      const auto literal = text.literals.find(IsA(node, Const) ? castNode(Const, node)->location : -1);
      if (literal != text.literals.end()) visit_literal(literal->second, castNode(Const, node)->consttype);
      return true;
    });
  }

  void visit_literal(const std::string& literal, Oid type) const {
    require_fixed(settings_to_read(literal, type), format("the literal '{}'", literal));
  }

  // With the cast to the function's result, which the server adds as it runs.
  Query* parse_body(const pg::Function& function, FuncExpr* call) const {
    // Reading a literal can run a domain's check.
    const pg::RunAs owner(pg::relation_owner(view_), namespace_search_path);
    Query* body = analyze::parsed_body(function, call);
    if (body == nullptr || ExecCleanTargetListLength(body->targetList) != 1) return body;
    TargetEntry* result = linitial_node(TargetEntry, body->targetList);
    Node* value = pg::node(result->expr);
    if (Node* cast = PG(coerce_to_target_type(nullptr, value, exprType(value), call->funcresulttype, -1,
                                              COERCION_ASSIGNMENT, COERCE_IMPLICIT_CAST, -1)))
      result->expr = reinterpret_cast<Expr*>(cast);
    return body;
  }

  // Nothing tells the type of an expression here, so any of the types that are named may meet.
  void visit_words(const BodyWords& body, std::vector<Oid> types) {
    for (const char* word : {"current_user", "current_role", "session_user", "system_user", "user",
                             "current_schema", "show", "execute"}) {
      if (body.words.contains(word)) refuse(format("uses {}", word));
    }
    for (const char* word : {"current_date", "current_time", "localtime", "localtimestamp"}) {
      if (body.words.contains(word)) require_fixed({"TimeZone"}, word);
    }
    for (const Oid relation : body.relations) visit_relation(relation);
    std::ranges::copy(body.types, std::back_inserter(types));
    std::erase_if(types, [](Oid type) { return PG(get_typtype(type)) == TYPTYPE_PSEUDO; });
    for (const auto& call : body.calls) {
      const std::optional<std::string>& literal = call.second;
      std::vector<Node*> arguments;
      if (literal) {
        const char* text = literal->c_str();
        arguments = {
            nullptr,
            pg::node(PG(makeConst(TEXTOID, -1, InvalidOid, -1, CStringGetTextDatum(text), false, false)))};
      }
      if (is_candidate(call.first, literal)) visit_call({call.first, arguments, types, types}, nullptr);
    }
    for (const Oid type : types) {
      visit_domain(type);
      if (!settings_to_convert({type}, Form::Parsed).contains("DateStyle")) continue;
      for (const auto& literal : body.literals) {
        if (looks_like_date(literal.second)) visit_literal(literal.second, type);
      }
      for (const std::string& function : body.promoting_calls) {
        if (PG(getBaseType(type)) == DATEOID) require_fixed({"TimeZone"}, function + " beside a date");
      }
    }
    const SettingNames printed = settings_to_convert(types, Form::Printed);
    if (printed.contains("TimeZone")) require_fixed({"TimeZone"}, "a time with a zone");
    if (std::ranges::any_of(types, [](Oid type) { return PG(TypeCategory(type)) == TYPCATEGORY_STRING; }))
      require_fixed(printed, "text beside another type");
  }

  Oid view_;
  Oid owner_ = InvalidOid;  // of the innermost view
  std::set<Oid> views_;
  std::set<std::pair<Oid, SettingNames>> domains_;
  std::set<std::tuple<Oid, std::vector<Oid>, SettingNames>> calls_;
  std::vector<Oid> open_;  // the functions whose bodies are being visited
  SettingNames fixed_;     // by their SET clauses
  std::vector<Query*> levels_;
  std::vector<Oid> record_fields_{RECORDOID};  // of the function in FROM that comes next
};

}  // namespace

void require_same_for_all_readers(Oid view) { const ReaderCheck check(view); }

}  // namespace pg_trickle::api
