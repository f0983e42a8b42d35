// Scalar expressions: their columns are resolved to the IR's, and the server prints them.
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/delta/sql.hpp"
#include "pg_trickle/pg/expression.hpp"

namespace pg_trickle::analyze {
namespace {

// Above any real range table index.
constexpr int kFirstPlaceholder = 1 << 20;

bool is_known(Node* node) {
  switch (nodeTag(node)) {
    case T_FieldSelect: {
      // The server can name a field of an anonymous record only inside the query that built it.
      Node* record = pg::node(castNode(FieldSelect, node)->arg);
      return PG(exprType(record)) != RECORDOID || IsA(record, FuncExpr) || IsA(record, RowExpr);
    }
    case T_List:
    case T_TargetEntry:
    case T_SortGroupClause:
    case T_Const:
    case T_FuncExpr:
    case T_NamedArgExpr:
    case T_OpExpr:
    case T_DistinctExpr:
    case T_NullIfExpr:
    case T_ScalarArrayOpExpr:
    case T_BoolExpr:
    case T_SubscriptingRef:
    case T_RelabelType:
    case T_CoerceViaIO:
    case T_ArrayCoerceExpr:
    case T_ConvertRowtypeExpr:
    case T_CollateExpr:
    case T_CaseExpr:
    case T_CaseWhen:
    case T_CaseTestExpr:
    case T_ArrayExpr:
    case T_RowExpr:
    case T_RowCompareExpr:
    case T_CoalesceExpr:
    case T_MinMaxExpr:
    case T_SQLValueFunction:
    case T_XmlExpr:
    case T_NullTest:
    case T_BooleanTest:
    case T_CoerceToDomain:
      return true;
    default:
      return pg::compat::is_json_construct(node) || pg::compat::is_json_query(node) ||
             pg::compat::is_plain_json_behavior(node);
  }
}

bool is_costly_call(Node* node, int /*depth*/) {
  constexpr float kCostOfProcedures = 100;
  return std::ranges::any_of(functions_called_by(node), [](Oid function) {
    return pg::CatalogRow<FormData_pg_proc>(PROCOID, function)->procost >= kCostOfProcedures;
  });
}

struct ServerTree : delta::Tree {
  ServerTree(std::shared_ptr<MemoryContextData> memory, Node* tree) : memory(std::move(memory)), node(tree) {}
  std::shared_ptr<MemoryContextData> memory;
  Node* node;

  static Node* of(const Tree& tree) { return static_cast<const ServerTree&>(tree).node; }
  [[nodiscard]] bool equals(const Tree& other) const override { return PG(equal(node, of(other))); }
  [[nodiscard]] bool implies(const Tree& other) const override {
    return PG(predicate_implied_by(lappend(NIL, of(other)), lappend(NIL, node), false));
  }
};

}  // namespace

Translator::Translator(Analysis& analysis)
    : analysis_(analysis),
      trees_(PG(AllocSetContextCreate(TopMemoryContext, "pg_trickle expressions", ALLOCSET_SMALL_SIZES)),
             MemoryContextDelete) {}

std::shared_ptr<const delta::Tree> Translator::kept(Node* tree) const {
  const pg::AllocateIn lasting(trees_.get());
  return std::make_shared<ServerTree>(trees_, pg::copy(tree));
}

Node* Translator::placeholder(ColumnId column) {
  const TypeId& type = types_.at(column);
  return pg::node(PG(makeVar(kFirstPlaceholder + column, 1, type.type, type.typmod, type.collation, 0)));
}

std::optional<ColumnId> Translator::placeholder_column(Node* tree) {
  if (!IsA(tree, Var) || castNode(Var, tree)->varno < kFirstPlaceholder) return std::nullopt;
  return castNode(Var, tree)->varno - kFirstPlaceholder;
}

const ColumnList& Translator::columns_of(const Level& level, const Var& var) {
  if (var.varattno < 0) throw Unsupported("a system column");
  const Level* owner = &level;
  for (Index up = 0; up < var.varlevelsup; ++up) owner = owner->parent;
  return owner->columns.at(var.varno);
}

bool Translator::is_made_of_fields(const Level& level, const Var& var) const {
  return var.varattno == 0 && types_.at(columns_of(level, var)[0]).type != RECORDOID;
}

// CASE WHEN marker THEN ROW(fields)::type END
Node* Translator::row_of_fields(Oid type, const ColumnList& columns) {
  if (PG(get_typtype(type)) == TYPTYPE_DOMAIN) throw Unsupported("a whole row whose type is a domain");
  std::vector<Node*> fields;
  for (const ColumnId column : std::span(columns).subspan(1))
    fields.push_back(column != kNoColumn ? placeholder(column)
                                         : pg::node(PG(makeNullConst(INT4OID, -1, InvalidOid))));
  List* arguments = pg::list_of(fields);
  Node* marker = placeholder(columns[0]);
  return pg::call([&] {
    RowExpr* row = makeNode(RowExpr);
    row->args = arguments;
    row->row_typeid = type;
    row->row_format = COERCE_EXPLICIT_CAST;
    return pg::only_when(marker, pg::node(row));
  });
}

Node* Translator::resolve(Level& level, Node* tree, Rel& rows) {
  if (placeholder_column(tree)) return tree;
  for (const auto& known : level.computed) {
    if (PG(equal(known.first, tree))) return placeholder(known.second);
  }
  if (IsA(tree, Var)) {
    const Var& var = *castNode(Var, tree);
    const ColumnList& columns = columns_of(level, var);
    return is_made_of_fields(level, var) ? row_of_fields(var.vartype, columns)
                                         : placeholder(columns.at(var.varattno));
  }
  if (Node* call = pg::compat::call_of_json_aggregate(tree)) return resolve(level, call, rows);
  if (IsA(tree, SubLink)) return placeholder(sublink(level, castNode(SubLink, tree), rows));
  if (IsA(tree, OpExpr)) {
    if (const auto test = compare_with_bound(level, castNode(OpExpr, tree), rows)) return placeholder(*test);
  }
  if (const auto time = level.clock_in_place ? std::nullopt : clock_column(tree, rows))
    return placeholder(*time);
  if (IsA(tree, Aggref) || IsA(tree, GroupingFunc)) throw Unsupported("an aggregate of an outer query");
  if (!is_known(tree)) throw Unsupported("an expression of a kind that has no delta rule");
  return pg::replace_children(tree, [&](Node* child) { return resolve(level, child, rows); });
}

delta::Expr Translator::deparse(Node* resolved) {
  delta::Expr result{.sql = "", .unstable = stability(resolved).why, .tree = kept(resolved)};
  ColumnList columns;
  Node* numbered = pg::copy(resolved);
  pg::walk(numbered, [&](Node* node, int) {
    const auto column = placeholder_column(node);
    if (!column) return true;
    ++result.mentions;
    if (result.uses.insert(*column).second) columns.push_back(*column);
    Var* var = castNode(Var, node);
    var->varnosyn = var->varno = 1;
    var->varattnosyn = var->varattno =
        static_cast<AttrNumber>(std::ranges::find(columns, *column) - columns.begin() + 1);
    return true;
  });
  List* context = pg::deparse_context(delta::names(columns));
  result.sql = PG(deparse_expression(numbered, context, false, true));
  describe_condition(resolved, result);
  return result;
}

delta::Expr Translator::with_clock_in_place(Level& level, Node* tree, Rel& rows) {
  level.clock_in_place = true;
  delta::Expr result = expression(level, tree, rows);
  level.clock_in_place = false;
  return result;
}

delta::Expr Translator::expression(Level& level, Node* tree, Rel& rows) {
  return deparse(resolve(level, tree, rows));
}

ColumnId Translator::column(Level& level, Node* tree, Rel& rows) {
  if (PG(expression_returns_set(tree))) expand_sets(level, tree, rows);
  Node* resolved = resolve(level, tree, rows);
  // An outer query's column gets a copy, which an outer join here can make NULL.
  if (const auto plain = placeholder_column(resolved); plain && rows->columns.contains(*plain)) return *plain;
  const ColumnId computed = new_computed_column(resolved);
  const delta::Expr value = deparse(resolved);
  // No index on these rows can hold a value of other rows.
  if (!std::ranges::includes(rows->columns, value.uses)) {
    query_.columns[computed] = {query_.type(computed)};
    source_columns_.erase(computed);
  }
  query_.columns[computed].costly = pg::contains(resolved, is_costly_call);
  rows = delta::make_below_correlation(delta::Map{{{computed, value}}}, {rows});
  return computed;
}

ColumnId Translator::new_computed_column(Node* resolved) {
  const ColumnId column = new_column(type_of(resolved));
  if (types_[column].type == NUMERICOID && has_fixed_scale(resolved))
    query_.columns[column].type.exact = true;
  describe_computed(column, resolved);
  return column;
}

bool Translator::has_fixed_scale(Node* resolved) const {
  if (const auto plain = placeholder_column(resolved)) return query_.type(*plain).exact;
  if (IsA(resolved, Const) || PG(exprTypmod(resolved)) >= 0) return true;
  if (IsA(resolved, FuncExpr)) {
    const Oid cast = castNode(FuncExpr, resolved)->funcid;
    return cast == F_NUMERIC_INT2 || cast == F_NUMERIC_INT4 || cast == F_NUMERIC_INT8;
  }
  if (!IsA(resolved, OpExpr)) return false;
  const Oid function = PG(get_opcode(castNode(OpExpr, resolved)->opno));
  return (function == F_NUMERIC_ADD || function == F_NUMERIC_SUB || function == F_NUMERIC_MUL) &&
         std::ranges::all_of(pg::items(castNode(OpExpr, resolved)->args),
                             [&](Node* operand) { return has_fixed_scale(operand); });
}

ColumnId Translator::compute(const TypeId& type, delta::Expr value, Rel& rows) {
  const ColumnId column = new_column(type);
  rows = delta::make_below_correlation(delta::Map{{{column, std::move(value)}}}, {rows});
  return column;
}

ColumnId Translator::new_column(const TypeId& type) {
  if (!described_.contains(type)) described_[type] = describe_type(type);
  types_.push_back(type);
  return query_.add_column({described_[type]});
}

Rel Translator::one_row() { return delta::make(delta::Generate{{"SELECT"}, {}}); }

}  // namespace pg_trickle::analyze
