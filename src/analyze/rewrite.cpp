#include "pg_trickle/analyze/rewrite.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/store.hpp"

namespace pg_trickle::analyze {
namespace {

::Expr* as_fixed_time(Node* text) {
  const Oid function = pg::store_function("fixed_time");
  const Oid collation = PG(exprCollation(text));
  Node* value = converted(text, TEXTOID);
  return &PG(makeFuncExpr(function, TEXTOID, lappend(NIL, value), collation, collation, COERCE_EXPLICIT_CALL))
              ->xpr;
}

// A time with a zone and no date takes today's offset, so that type is not among these.
void guard(CoerceViaIO* cast) {
  Node* text = pg::node(cast->arg);
  const Oid from = PG(getBaseType(exprType(text)));
  const Oid to = cast->resulttype;
  if ((to != DATEOID && to != TIMEOID && to != TIMESTAMPOID && to != TIMESTAMPTZOID) ||
      (from != TEXTOID && from != VARCHAROID && from != BPCHAROID) || IsA(text, Const))
    return;
  cast->arg = as_fixed_time(text);
}

// The cast of the elements is never printed, so the guard that it has been given must go on the whole array.
void guard(ArrayCoerceExpr* cast) {
  const auto is_guarded = [](Node* node, int) {
    return IsA(node, CoerceViaIO) && reads_fixed_time(*castNode(CoerceViaIO, node));
  };
  if (!pg::contains(pg::node(cast->elemexpr), is_guarded)) return;
  Node* array = pg::node(cast->arg);
  cast->arg = reinterpret_cast<::Expr*>(converted(pg::node(as_fixed_time(array)), PG(exprType(array))));
}

// CASE WHEN first IS NOT NULL THEN ARRAY[first, ...] END
Node* by_fraction(Aggref* call) {
  const Oid single =
      call->aggfnoid == F_PERCENTILE_CONT__FLOAT8_FLOAT8       ? F_PERCENTILE_CONT_FLOAT8_FLOAT8
      : call->aggfnoid == F_PERCENTILE_CONT__FLOAT8_INTERVAL   ? F_PERCENTILE_CONT_FLOAT8_INTERVAL
      : call->aggfnoid == F_PERCENTILE_DISC__FLOAT8_ANYELEMENT ? F_PERCENTILE_DISC_FLOAT8_ANYELEMENT
                                                               : InvalidOid;
  const Const* list = single != InvalidOid ? constant(pg::items(call->aggdirectargs)[0]) : nullptr;
  ArrayType* fractions = list != nullptr ? PG(DatumGetArrayTypeP(list->constvalue)) : nullptr;
  constexpr int kMaxFractions = 16;
  if (fractions == nullptr || ARR_NDIM(fractions) != 1 || ARR_HASNULL(fractions) ||
      ARR_LBOUND(fractions)[0] != 1 || ARR_DIMS(fractions)[0] > kMaxFractions)
    return pg::node(call);
  return pg::call([&] {
    ArrayExpr* values = makeNode(ArrayExpr);
    values->array_typeid = call->aggtype;
    values->array_collid = call->aggcollid;
    values->element_typeid = get_element_type(call->aggtype);
    for (int i = 0; i < ARR_DIMS(fractions)[0]; ++i) {
      auto* one = static_cast<Aggref*>(copyObjectImpl(call));
      one->aggfnoid = single;
      one->aggtype = values->element_typeid;
      linitial_oid(one->aggargtypes) = FLOAT8OID;
      linitial(one->aggdirectargs) = makeConst(
          FLOAT8OID, -1, InvalidOid, sizeof(float8),
          Float8GetDatum(reinterpret_cast<float8*>(ARR_DATA_PTR(fractions))[i]), false, FLOAT8PASSBYVAL);
      values->elements = lappend(values->elements, one);
    }
    return pg::unless_null(lappend(NIL, linitial(values->elements)), pg::node(values));
  });
}

// age(current_date::type, born), which shows the part that moves with the clock.
void spell_out_age(FuncExpr* call) {
  if (call->funcid != F_AGE_TIMESTAMP && call->funcid != F_AGE_TIMESTAMPTZ) return;
  const bool zoned = call->funcid == F_AGE_TIMESTAMPTZ;
  Node* today = pg::call([] {
    SQLValueFunction* date = makeNode(SQLValueFunction);
    date->op = SVFOP_CURRENT_DATE;
    date->type = DATEOID;
    date->typmod = -1;
    return pg::node(date);
  });
  call->funcid = zoned ? F_AGE_TIMESTAMPTZ_TIMESTAMPTZ : F_AGE_TIMESTAMP_TIMESTAMP;
  call->args =
      pg::list_of<Node>({converted(today, zoned ? TIMESTAMPTZOID : TIMESTAMPOID), pg::items(call->args)[0]});
}

Node* simplify(Node* tree) {
  Node* node = pg::replace_children(tree, simplify);
  if (IsA(node, CoerceViaIO)) guard(castNode(CoerceViaIO, node));
  if (IsA(node, ArrayCoerceExpr)) guard(castNode(ArrayCoerceExpr, node));
  if (IsA(node, FuncExpr)) spell_out_age(castNode(FuncExpr, node));
  return IsA(node, Aggref) ? by_fraction(castNode(Aggref, node)) : node;
}

}  // namespace

Query* simplified(Query* query) { return castNode(Query, simplify(pg::node(query))); }

Node* converted(Node* value, Oid type) {
  return PG(coerce_to_target_type(nullptr, value, exprType(value), type, -1, COERCION_EXPLICIT,
                                  COERCE_EXPLICIT_CAST, -1));
}

std::string word_of_clock(std::string_view text) {
  std::string word;
  for (const unsigned char c : std::string(text) + " ") {
    if (std::isalpha(c) != 0) {
      word += static_cast<char>(pg_ascii_tolower(c));
      continue;
    }
    if (word == "now" || word == "today" || word == "tomorrow" || word == "yesterday") break;
    word.clear();
  }
  return word;
}

bool reads_fixed_time(const CoerceViaIO& cast) {
  return IsA(cast.arg, FuncExpr) && castNode(FuncExpr, cast.arg)->funcid == pg::store_function("fixed_time");
}

}  // namespace pg_trickle::analyze
