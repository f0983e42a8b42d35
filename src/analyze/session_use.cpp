#include "pg_trickle/analyze/session_use.hpp"

#include "pg_trickle/analyze/rewrite.hpp"
#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/names.hpp"

extern "C" {
#include <commands/proclang.h>
}

namespace pg_trickle::analyze {
namespace {

using fmt::format;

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
  if (!is_builtin(function)) return true;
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

}  // namespace

void SessionUse::require_fixed(const SettingNames& names, const std::string& use) {
  for (const std::string& name : names) {
    if (name == kTheSession) refuse(format("uses {}, which can depend on the reader's session", use));
    if (!fixed_.contains(pg::lower_case(name))) on_setting(name, use);
  }
}

void SessionUse::refuse(const std::string& why) const { throw refusal(why); }

void SessionUse::visit_relation(Oid relid) {
  if (!open_.empty()) refuse(format("reads {} with its caller's rights", pg::relation_name(relid)));
  on_relation(relid);
}

void SessionUse::visit_query(Query* query) {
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

void SessionUse::visit(Node* tree) {
  PG(check_stack_depth());
  pg::walk(tree, [&](Node* node, int) { return enter(node); });
}

// False if the node's children have been seen to.
bool SessionUse::enter(Node* node) {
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
  for (const Oid function : IsA(node, CoerceViaIO) ? std::vector<Oid>{} : functions_called_by(node)) {
    const std::vector<Node*> arguments = operands_of(node);
    const Oid result = PG(exprType(node));
    visit_call({function, arguments, types_of(arguments),
                result == RECORDOID ? std::exchange(record_fields_, {RECORDOID}) : std::vector{result}},
               IsA(node, FuncExpr) ? castNode(FuncExpr, node) : nullptr);
  }
  return true;
}

void SessionUse::visit_domain(Oid type) {
  if (PG(get_typtype(type)) != TYPTYPE_DOMAIN || !domains_.emplace(type, fixed_).second) return;
  for (Node* check : pg::checks_of_domain(type)) visit(check);
  visit_domain(pg::CatalogRow<FormData_pg_type>(TYPEOID, type)->typbasetype);
}

void SessionUse::visit_keyword(SQLValueFunctionOp keyword) {
  if (keyword == SVFOP_CURRENT_TIMESTAMP || keyword == SVFOP_CURRENT_TIMESTAMP_N ||
      keyword == SVFOP_CURRENT_CATALOG)
    return;
  if (keyword > SVFOP_LOCALTIMESTAMP_N) refuse("uses the current user or schema");
  require_fixed({"TimeZone"}, "the local date or time");
}

// With an anonymous record's fields in its place, where they are known.
std::vector<Oid> SessionUse::types_of(const std::vector<Node*>& values) const {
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
void SessionUse::visit_call(Call call, FuncExpr* written, bool is_support) {
  const pg::Function function(call.function);
  const std::string name = PG(format_procedure(call.function));
  on_call(call.function);
  const std::string source = function.source();
  // Another name for one of the server's.
  if (!is_builtin(call.function) && function->prolang == INTERNALlanguageId &&
      function->prokind != PROKIND_AGGREGATE)
    call.function = PG(fmgr_internal_function(source.c_str()));
  if (is_builtin(call.function)) return require_fixed(settings_used(call), name);
  if (is_unaccent(call.function)) return;
  if (function->provolatile != PROVOLATILE_IMMUTABLE && !(is_support && is_left_volatile(call.function)))
    refuse(format("calls {}, which is not IMMUTABLE", name));
  if (function->prolang == ClanguageId || !calls_.emplace(call.function, call.inputs, fixed_).second) return;
  if (function->prokind == PROKIND_AGGREGATE) {
    for (const Oid support : support_functions(call.function))
      visit_call({support, {}, call.inputs, call.outputs}, nullptr, /*is_support=*/true);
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
  if (!source.empty() && !fixed_.contains("search_path")) on_names_in_text();
  visit_body(function, call, written, source);
  fixed_ = outer;
  open_.pop_back();
}

void SessionUse::visit_body(const pg::Function& function, const Call& call, FuncExpr* written,
                            const std::string& source) {
  const std::span<const Oid> parameters(function->proargtypes.values, function->pronargs);
  const bool is_sql = function->prolang == SQLlanguageId;
  const bool is_polymorphic =
      std::ranges::any_of(parameters, [](Oid type) { return IsPolymorphicType(type); });
  if (written == nullptr && !is_polymorphic) {
    written = PG(
        makeFuncExpr(call.function, function->prorettype, NIL, InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL));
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
void SessionUse::visit_literals(Query* body, const BodyWords& text) {
  pg::walk(pg::node(body), [&](Node* node, int) {
    const auto literal = text.literals.find(IsA(node, Const) ? castNode(Const, node)->location : -1);
    if (literal != text.literals.end()) visit_literal(literal->second, castNode(Const, node)->consttype);
    return true;
  });
}

void SessionUse::visit_literal(const std::string& literal, Oid type) {
  require_fixed(settings_to_read(literal, type), format("the literal '{}'", literal));
}

// With the cast to the function's result, which the server adds as it runs.
Query* SessionUse::parse_body(const pg::Function& function, FuncExpr* call) const {
  // Reading a literal can run a domain's check.
  const pg::RunAs owner(owner_, namespace_search_path);
  Query* body = parsed_body(function, call);
  if (body == nullptr || ExecCleanTargetListLength(body->targetList) != 1) return body;
  TargetEntry* result = linitial_node(TargetEntry, body->targetList);
  Node* value = pg::node(result->expr);
  if (Node* cast = PG(coerce_to_target_type(nullptr, value, exprType(value), call->funcresulttype, -1,
                                            COERCION_ASSIGNMENT, COERCE_IMPLICIT_CAST, -1)))
    result->expr = reinterpret_cast<Expr*>(cast);
  return body;
}

// Nothing tells the type of an expression here, so any of the types that are named may meet.
void SessionUse::visit_words(const BodyWords& body, std::vector<Oid> types) {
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

}  // namespace pg_trickle::analyze
