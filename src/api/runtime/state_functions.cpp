// The functions by which generated SQL keeps the states of aggregates that have a combine function. The
// arguments of each end with the aggregate, and with its own arguments or NULLs of their types.
#include "pg_trickle/analyze/partial_aggregate.hpp"

namespace pg_trickle::api {
namespace {

using analyze::PartialAggregate;

pg::Value value_at(FunctionCallInfo fcinfo, int position) {
  return PG_ARGISNULL(position) ? pg::Value() : PG_GETARG_DATUM(position);
}

Datum returned(FunctionCallInfo fcinfo, pg::Value value) {
  fcinfo->isnull = !value;
  return value.value_or(0);
}

PartialAggregate& aggregate_at(FunctionCallInfo fcinfo, int position) {
  FmgrInfo* call = fcinfo->flinfo;
  auto* known = static_cast<PartialAggregate*>(call->fn_extra);
  if ((known == nullptr && PG(get_fn_expr_argtype(call, position)) != REGPROCEDUREOID) ||
      PG_ARGISNULL(position) || (known != nullptr && known->function() != PG_GETARG_OID(position)))
    throw pg::Error(ERRCODE_INVALID_PARAMETER_VALUE, "the aggregate must be a constant of type regprocedure");
  if (known != nullptr) return *known;
  analyze::AggregateSignature signature{PG_GETARG_OID(position), {}, PG_GET_COLLATION()};
  for (int i = position + 1; i < PG_NARGS(); ++i)
    signature.arguments.push_back(PG(get_fn_expr_argtype(call, i)));
  const pg::AllocateIn lasting(call->fn_mcxt);
  call->fn_extra = known = new (PG(palloc(sizeof(PartialAggregate)))) PartialAggregate(signature);
  return *known;
}

struct GroupState {
  PartialAggregate& aggregate;
  PartialAggregate::State state;
};

// Calls `add` as often as the weight says, which is the second argument. A removal adds nothing.
template <class Add>
Datum add_to_group(FunctionCallInfo fcinfo, int aggregate_position, const Add& add) {
  MemoryContext memory = nullptr;
  if (AggCheckCallContext(fcinfo, &memory) != AGG_CONTEXT_AGGREGATE)
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "this function is part of an aggregate");
  PartialAggregate& aggregate = aggregate_at(fcinfo, aggregate_position);
  auto* group = PG_ARGISNULL(0) ? new (PG(MemoryContextAlloc(memory, sizeof(GroupState))))
                                      GroupState{aggregate, {}}
                                : reinterpret_cast<GroupState*>(PG_GETARG_POINTER(0));
  const int weight = PG_ARGISNULL(1) ? 0 : PG_GETARG_INT32(1);
  if (weight > 0) add(*group);
  if (weight <= 1) return PointerGetDatum(group);
  pg::Arena scratch;
  const pg::AllocateIn each_time(scratch.get());
  for (int copy = 1; copy < weight; ++copy, scratch.reset()) {
    pg::check_for_interrupts();
    add(*group);
  }
  return PointerGetDatum(group);
}

}  // namespace

// A dump holds no states, since a restored stream table is rebuilt.
PG_TRICKLE_FUNCTION(aggregate_state_in) { return PointerGetDatum(PG(cstring_to_text(""))); }
PG_TRICKLE_FUNCTION(aggregate_state_out) { return CStringGetDatum(PG(pstrdup(""))); }

// Transition function of state_of(weight, aggregate, arguments).
PG_TRICKLE_FUNCTION(add_row_to_state) {
  // Or the transition function could change one in place, and the next copy of the row would differ.
  for (int i = 3; i < PG_NARGS() && !PG_ARGISNULL(1) && PG_GETARG_INT32(1) > 1; ++i) {
    const int16 length = PG(get_typlen(get_fn_expr_argtype(fcinfo->flinfo, i)));
    fcinfo->args[i].value = MakeExpandedObjectReadOnly(PG_GETARG_DATUM(i), PG_ARGISNULL(i), length);
  }
  return add_to_group(fcinfo, 2, [&](GroupState& group) {
    if (!group.state.started) group.state = group.aggregate.start(fcinfo->context);
    group.aggregate.add_row(fcinfo->context, group.state, std::span(fcinfo->args, PG_NARGS()).subspan(3));
  });
}

// Transition function of sum_states(weight, state, aggregate, arguments).
PG_TRICKLE_FUNCTION(add_state_to_state) {
  return add_to_group(fcinfo, 3, [&](GroupState& group) {
    if (!PG_ARGISNULL(2)) group.aggregate.add_stored(fcinfo->context, group.state, PG_GETARG_DATUM(2));
  });
}

PG_TRICKLE_FUNCTION(store_state) {
  auto* group = reinterpret_cast<GroupState*>(PG_GETARG_POINTER(0));
  return returned(fcinfo, group->aggregate.store(fcinfo->context, group->state));
}

// combine_states(state, state, aggregate, arguments)
PG_TRICKLE_FUNCTION(combine_states) {
  return returned(fcinfo, aggregate_at(fcinfo, 2).combine(value_at(fcinfo, 0), value_at(fcinfo, 1)));
}

// result_of(state, a NULL of the result's type, aggregate, arguments)
PG_TRICKLE_FUNCTION(result_of) {
  PartialAggregate& aggregate = aggregate_at(fcinfo, 2);
  if (PG(get_fn_expr_rettype(fcinfo->flinfo)) != aggregate.result_type())
    throw pg::Error(ERRCODE_DATATYPE_MISMATCH, "the aggregate's result has another type");
  return returned(fcinfo, aggregate.result(value_at(fcinfo, 0)));
}

}  // namespace pg_trickle::api
