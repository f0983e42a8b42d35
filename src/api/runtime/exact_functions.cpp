// Arithmetic that loses nothing, so that a removed row can be subtracted again.
#include "pg_trickle/delta/moments.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::api {
namespace {

using delta::Moments;

// It lives in the aggregate's memory, which the server measures and frees, so it is never destroyed.
class MomentsState : std::pmr::memory_resource {
 public:
  explicit MomentsState(MemoryContext context) : context_(context) {}
  Moments moments{this};

 private:
  void* do_allocate(size_t bytes, size_t /*alignment*/) override {
    return PG(MemoryContextAlloc(context_, bytes));
  }
  void do_deallocate(void* block, size_t /*bytes*/, size_t /*alignment*/) override { pfree(block); }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  MemoryContext context_;
};

MomentsState* state_argument(FunctionCallInfo fcinfo) {
  if (!PG_ARGISNULL(0)) return reinterpret_cast<MomentsState*>(PG_GETARG_POINTER(0));
  MemoryContext context = nullptr;
  if (AggCheckCallContext(fcinfo, &context) == 0)
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "this function is part of an aggregate");
  return new (PG(MemoryContextAlloc(context, sizeof(MomentsState)))) MomentsState(context);
}

Moments moments_argument(FunctionCallInfo fcinfo, int position) {
  if (PG_ARGISNULL(position)) return Moments();
  const bytea* bytes = PG(PG_GETARG_BYTEA_PP(position));
  return Moments({VARDATA_ANY(bytes), VARSIZE_ANY_EXHDR(bytes)});
}

template <class Body>
Datum with_server_errors(const Body& body) {
  try {
    return body();
  } catch (const std::overflow_error&) {
    throw pg::Error(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE, "value out of range: overflow");
  } catch (const std::invalid_argument& cause) {
    throw pg::Error(ERRCODE_INVALID_PARAMETER_VALUE, fmt::format("invalid moments: {}", cause.what()));
  }
}

}  // namespace

// Transition function of moments(order, weight, y, x).
PG_TRICKLE_FUNCTION(accumulate_moments) {
  MomentsState* state = state_argument(fcinfo);
  if (!PG_ARGISNULL(1) && !PG_ARGISNULL(2) && !PG_ARGISNULL(3) && !PG_ARGISNULL(4)) {
    const int order = std::clamp<int>(PG_GETARG_INT32(1), Moments::Sums, Moments::Pairs);
    state->moments.add(static_cast<Moments::Order>(order), PG_GETARG_INT32(2), PG_GETARG_FLOAT8(3),
                       PG_GETARG_FLOAT8(4));
  }
  return PointerGetDatum(state);
}

// Transition function of sum_moments(weight, moments).
PG_TRICKLE_FUNCTION(accumulate_sum_moments) {
  return with_server_errors([&] {
    MomentsState* state = state_argument(fcinfo);
    if (!PG_ARGISNULL(1)) state->moments += moments_argument(fcinfo, 2) *= PG_GETARG_INT32(1);
    return PointerGetDatum(state);
  });
}

// Text and bytea are laid out alike.
PG_TRICKLE_FUNCTION(finish_moments) {
  return pg::text_datum(PG_ARGISNULL(0) ? Moments().bytes() : state_argument(fcinfo)->moments.bytes());
}

PG_TRICKLE_FUNCTION(add_moments) {
  return with_server_errors(
      [&] { return pg::text_datum((moments_argument(fcinfo, 0) += moments_argument(fcinfo, 1)).bytes()); });
}

PG_TRICKLE_FUNCTION(statistic) {
  return with_server_errors([&] {
    const std::optional<double> value =
        moments_argument(fcinfo, 1).statistic(pg::text_of(PG_GETARG_DATUM(0)));
    fcinfo->isnull = !value;
    return Float8GetDatum(value.value_or(0));
  });
}

// The server's own product goes through a float.
PG_TRICKLE_FUNCTION(times) {
  return pg::call([&] {
    const int64 factor = PG_GETARG_INT32(1);
    Datum power = factor < 0 ? DirectFunctionCall1(interval_um, PG_GETARG_DATUM(0)) : PG_GETARG_DATUM(0);
    Datum product = PointerGetDatum(palloc0(sizeof(Interval)));
    for (int64 left = std::abs(factor); left > 0; left /= 2) {
      if (left % 2 != 0) product = DirectFunctionCall2(interval_pl, product, power);
      if (left > 1) power = DirectFunctionCall2(interval_pl, power, power);
    }
    return product;
  });
}

}  // namespace pg_trickle::api
