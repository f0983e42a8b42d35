// A deserialization function trusts its input, since the server gives it only what its own workers have just
// made. So a stored state must be beyond forgery, and must never be read by other code than wrote it. No
// input function or cast makes a value of aggregate_state, and each begins with a digest of all that decides
// its format. A state with another digest is an error, after which a refresh recomputes its stage.
#include "pg_trickle/analyze/partial_aggregate.hpp"

#include <dlfcn.h>
#include <sys/stat.h>

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/functions.hpp"
#include "pg_trickle/pg/internals.hpp"
#include "pg_trickle/pg/result_set.hpp"

extern "C" {
#include <parser/parse_agg.h>
#include <utils/fmgrprotos.h>
}

namespace pg_trickle::analyze {
namespace {

using AggregateRow = pg::CatalogRow<FormData_pg_aggregate>;

bool is_pseudo_type(Oid type) { return PG(get_typtype(type)) == TYPTYPE_PSEUDO; }

// Its result's type, or InvalidOid if it cannot take those arguments.
Oid resolved_result(const AggregateSignature& aggregate) {
  const pg::Function function(aggregate.function);
  const std::vector<Oid>& actual = aggregate.arguments;
  if (function->pronargs != std::ssize(actual) || function->provariadic == ANYOID ||
      std::ranges::any_of(actual, is_pseudo_type))
    return InvalidOid;
  std::vector<Oid> declared(function->proargtypes.values, function->proargtypes.values + actual.size());
  const Oid result = PG(enforce_generic_type_consistency(actual.data(), declared.data(), function->pronargs,
                                                         function->prorettype, false));
  const auto fits = [](Oid given, Oid taken) { return PG(IsBinaryCoercible(given, taken)); };
  return std::ranges::equal(actual, declared, fits) ? result : InvalidOid;
}

// InvalidOid unless it has states that can be stored and combined.
Oid storable_state(AggregateSignature aggregate) {
  const AggregateRow row(AGGFNOID, aggregate.function);
  if (!row || row->aggkind != AGGKIND_NORMAL || row->aggcombinefn == InvalidOid ||
      resolved_result(aggregate) == InvalidOid)
    return InvalidOid;
  const Oid type =
      PG(resolve_aggregate_transtype(aggregate.function, row->aggtranstype, aggregate.arguments.data(),
                                     static_cast<int>(aggregate.arguments.size())));
  if (type != INTERNALOID) return is_pseudo_type(type) ? InvalidOid : type;
  // The server's own are sums, which have better rules, and lists, whose state is as large as their group.
  return row->aggserialfn != InvalidOid && !is_builtin(aggregate.function) ? type : InvalidOid;
}

// A package can replace a library without any change to the catalogs. The answer is kept, since this process
// goes on running the library that it loaded.
int64 library_size(const FmgrInfo& function) {
  static auto* sizes = new std::map<void*, int64>;
  Dl_info library;
  struct stat file {};
  if (function.fn_addr == nullptr || dladdr(reinterpret_cast<void*>(function.fn_addr), &library) == 0)
    return 0;
  const auto [known, is_new] = sizes->try_emplace(library.dli_fbase);
  if (is_new && stat(library.dli_fname, &file) == 0) known->second = file.st_size;
  return known->second;
}

// Those that the parser and the executor would ask for.
void require_privileges(Oid aggregate) {
  const pg::Function function(aggregate);
  if (!PG(pg::compat::may_use_schema(function->pronamespace, GetUserId())))
    PG(aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_SCHEMA, get_namespace_name(function->pronamespace)));
  if (!PG(pg::compat::may_execute(aggregate, GetUserId())))
    PG(aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_AGGREGATE, NameStr(function->proname)));
  const AggregateRow row(AGGFNOID, aggregate);
  for (const Oid support :
       {row->aggtransfn, row->aggcombinefn, row->aggserialfn, row->aggdeserialfn, row->aggfinalfn}) {
    if (support != InvalidOid && !PG(pg::compat::may_execute(support, function->proowner)))
      PG(aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, get_func_name(support)));
  }
}

void look_up(Oid function, ::Expr* expression, FmgrInfo& info) {
  pg::call([&] {
    InvokeFunctionExecuteHook(function);
    fmgr_info(function, &info);
  });
  info.fn_expr = pg::node(expression);
}

MemoryContext memory_of(Node* caller) {
  FunctionCallInfoBaseData call{};
  call.context = caller;
  MemoryContext memory = nullptr;
  if (AggCheckCallContext(&call, &memory) == 0)
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "this function is part of an aggregate");
  return memory;
}

}  // namespace

bool can_combine(const AggregateSignature& aggregate) {
  if (storable_state(aggregate) == InvalidOid) return false;
  if (!AggregateRow(AGGFNOID, aggregate.function).field(Anum_pg_aggregate_agginitval)) return true;
  bool neutral = false;
  pg::succeeds([&] { neutral = PartialAggregate(aggregate).has_neutral_start(); });
  return neutral;
}

PartialAggregate::PartialAggregate(const AggregateSignature& aggregate)
    : function_(aggregate.function), collation_(aggregate.collation), result_type_(InvalidOid) {
  const Oid type = storable_state(aggregate);
  if (type == InvalidOid)
    throw pg::Error(ERRCODE_WRONG_OBJECT_TYPE,
                    "no aggregate with a state that can be stored takes these arguments");
  require_privileges(function_);
  result_type_ = resolved_result(aggregate);
  PG(get_typlenbyval(type, &length_, &by_value_));

  const AggregateRow row(AGGFNOID, function_);
  std::vector<Oid> inputs = aggregate.arguments;
  const int count = static_cast<int>(inputs.size());
  Oid part = type;
  ::Expr* expression = nullptr;
  PG(build_aggregate_transfn_expr(inputs.data(), count, 0, false, type, collation_, row->aggtransfn,
                                  InvalidOid, &expression, nullptr));
  look_up(row->aggtransfn, expression, transition_);
  PG(build_aggregate_transfn_expr(&part, 1, 0, false, type, collation_, row->aggcombinefn, InvalidOid,
                                  &expression, nullptr));
  look_up(row->aggcombinefn, expression, combine_);
  if (type == INTERNALOID) {
    PG(build_aggregate_serialfn_expr(row->aggserialfn, &expression));
    look_up(row->aggserialfn, expression, serialize_);
    PG(build_aggregate_deserialfn_expr(row->aggdeserialfn, &expression));
    look_up(row->aggdeserialfn, expression, deserialize_);
  }
  if (row->aggfinalfn != InvalidOid) {
    extra_arguments_ = row->aggfinalextra ? count : 0;
    PG(build_aggregate_finalfn_expr(inputs.data(), 1 + extra_arguments_, type, result_type_, collation_,
                                    row->aggfinalfn, &expression));
    look_up(row->aggfinalfn, expression, final_);
  }
  if (const pg::Value written = row.field(Anum_pg_aggregate_agginitval)) {
    initial_ = pg::call([&] {
      Oid input = InvalidOid;
      Oid parameter = InvalidOid;
      getTypeInputInfo(type, &input, &parameter);
      return NullableDatum{OidInputFunctionCall(input, TextDatumGetCString(*written), parameter, -1), false};
    });
  }

  std::string format =
      fmt::format("{} {} {} {} {} {}", PG_VERSION_NUM / 10000, function_, fmt::join(inputs, ","),
                  row->aggtransfn, row->aggdeserialfn, library_size(deserialize_));
  for_each_type_within(type, [&](Oid within) { format += fmt::format(" {}", within); });
  const Datum described = pg::text_datum(format);
  std::memcpy(format_.data(), VARDATA(DatumGetPointer(PG(DirectFunctionCall1(sha256_bytea, described)))),
              format_.size());
}

NullableDatum PartialAggregate::call(FmgrInfo& function, Node* caller, NullableDatum first,
                                     std::span<const NullableDatum> rest) const {
  LOCAL_FCINFO(arguments, FUNC_MAX_ARGS);
  InitFunctionCallInfoData(*arguments, &function, static_cast<short>(1 + rest.size()), collation_, caller,
                           nullptr);
  arguments->args[0] = first;
  std::ranges::copy(rest, arguments->args + 1);
  const Datum value = PG(FunctionCallInvoke(arguments));
  return {value, arguments->isnull};
}

// A function may change its state in place, or give back an expanded value that is in the right memory
// already.
void PartialAggregate::replace(Node* caller, State& state, NullableDatum next) const {
  const NullableDatum old = std::exchange(state, {next, true}).datum;
  if (by_value_ || (!old.isnull && !next.isnull && next.value == old.value)) return;
  MemoryContext memory = memory_of(caller);
  const pg::AllocateIn lasting(memory);
  pg::call([&] {
    const bool stays = DatumIsReadWriteExpandedObject(next.value, next.isnull, length_) &&
                       MemoryContextGetParent(DatumGetEOHP(next.value)->eoh_context) == memory;
    if (!next.isnull && !stays) state.datum.value = datumCopy(next.value, false, length_);
    if (old.isnull) return;
    DatumIsReadWriteExpandedObject(old.value, false, length_) ? DeleteExpandedObject(old.value)
                                                              : pfree(DatumGetPointer(old.value));
  });
}

PartialAggregate::State PartialAggregate::start(Node* caller) const {
  State state;
  if (!initial_.isnull) replace(caller, state, initial_);
  return state;
}

void PartialAggregate::add_row(Node* caller, State& state, std::span<const NullableDatum> arguments) {
  if (transition_.fn_strict) {
    if (std::ranges::any_of(arguments, &NullableDatum::isnull)) return;
    if (!state.started && !arguments.empty()) return replace(caller, state, arguments[0]);
    if (state.datum.isnull) return;
  }
  replace(caller, state, call(transition_, caller, state.datum, arguments));
}

// The combine function is called only for two states that both matter. The server may never have run it, so
// it need not be ready for the NULL of a group without rows.
void PartialAggregate::add_part(Node* caller, State& state, NullableDatum part) {
  const bool serializes = serialize_.fn_oid != InvalidOid;
  // Only the combine function can copy an internal state to lasting memory.
  if (!state.started && !serializes) return replace(caller, state, part);
  if (part.isnull || (state.datum.isnull && !serializes)) {
    // Where a group begins with NULL, that part is as good as empty. Otherwise NULL is its result.
    if (initial_.isnull && !transition_.fn_strict)
      return replace(caller, state, part.isnull ? state.datum : part);
    if (transition_.fn_strict || combine_.fn_strict) return replace(caller, state, {0, true});
  }
  replace(caller, state, call(combine_, caller, state.datum, {&part, 1}));
}

void PartialAggregate::add_stored(Node* caller, State& state, Datum stored) {
  add_part(caller, state, load(caller, stored));
}

pg::Value PartialAggregate::store(Node* caller, const State& state) {
  if (!state.started) return std::nullopt;
  const bool serializes = serialize_.fn_oid != InvalidOid;
  NullableDatum datum =
      serializes && !state.datum.isnull ? call(serialize_, caller, state.datum, {}) : state.datum;
  const int length = serializes ? -1 : length_;
  const bool by_value = !serializes && by_value_;
  return pg::call([&] {
    if (length == -1 && !datum.isnull) datum.value = PointerGetDatum(PG_DETOAST_DATUM(datum.value));
    const Size size =
        VARHDRSZ + format_.size() + datumEstimateSpace(datum.value, datum.isnull, by_value, length);
    void* stored = palloc(size);
    SET_VARSIZE(stored, size);
    char* rest = std::ranges::copy(format_, VARDATA(stored)).out;
    datumSerialize(datum.value, datum.isnull, by_value, length, &rest);
    return PointerGetDatum(stored);
  });
}

NullableDatum PartialAggregate::load(Node* caller, Datum stored) {
  varlena* bytes = PG(PG_DETOAST_DATUM_PACKED(stored));
  if (VARSIZE_ANY_EXHDR(bytes) <= format_.size() ||
      !std::equal(format_.begin(), format_.end(), VARDATA_ANY(bytes)))
    throw pg::Error(ERRCODE_DATA_EXCEPTION, fmt::format("a stored state was not made by this version of {}()",
                                                        function_name(function_)));
  char* rest = VARDATA_ANY(bytes) + format_.size();
  NullableDatum datum{};
  datum.value = PG(datumRestore(&rest, &datum.isnull));
  const NullableDatum unused{0, false};
  return deserialize_.fn_oid == InvalidOid || datum.isnull ? datum
                                                           : call(deserialize_, caller, datum, {&unused, 1});
}

pg::Value PartialAggregate::combine(pg::Value first, pg::Value second) {
  if (!first || !second) return first ? first : second;
  return pg::as_aggregate(BYTEAOID, [&](Node* caller) {
    State state;
    for (const Datum stored : {*first, *second}) add_stored(caller, state, stored);
    return store(caller, state);
  });
}

pg::Value PartialAggregate::result(pg::Value stored) {
  return pg::as_aggregate(result_type_, [&](Node* caller) {
    State state = stored ? State{} : start(caller);
    if (stored) add_stored(caller, state, *stored);
    NullableDatum value = state.datum;
    if (final_.fn_oid != InvalidOid && !(final_.fn_strict && value.isnull))
      value = call(final_, caller, value, std::vector(extra_arguments_, NullableDatum{0, true}));
    return value.isnull ? pg::Value() : value.value;
  });
}

bool PartialAggregate::has_neutral_start() {
  const auto compare = [&](Node* caller) -> pg::Value {
    State twice = start(caller);
    add_part(caller, twice, start(caller).datum);
    return BoolGetDatum(!twice.datum.isnull &&
                        PG(datum_image_eq(twice.datum.value, initial_.value, by_value_, length_)));
  };
  return initial_.isnull || DatumGetBool(pg::as_aggregate(BOOLOID, compare).value_or(0));
}

}  // namespace pg_trickle::analyze
