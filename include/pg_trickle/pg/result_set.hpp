// Arguments and results of SQL-callable functions.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

inline Datum text_datum(std::string_view text) {
  return PointerGetDatum(PG(cstring_to_text_with_len(text.data(), static_cast<int>(text.size()))));
}
inline Value text_or_null(std::string_view text) { return text.empty() ? Value() : text_datum(text); }
inline std::string text_of(Datum value) { return PG(TextDatumGetCString(value)); }

inline std::vector<std::string> texts_of(Datum array) {
  Datum* elements = nullptr;
  int count = 0;
  PG(deconstruct_array(DatumGetArrayTypeP(array), TEXTOID, -1, false, TYPALIGN_INT, &elements, nullptr,
                       &count));
  std::vector<std::string> texts(count);
  std::transform(elements, elements + count, texts.begin(), text_of);
  return texts;
}

inline std::optional<std::string> text_argument(FunctionCallInfo fcinfo, int position) {
  if (PG_ARGISNULL(position)) return std::nullopt;
  return text_of(PG_GETARG_DATUM(position));
}

inline HeapTuple form_tuple(TupleDesc description, const std::vector<Value>& row) {
  std::vector<Datum> values(row.size());
  const auto nulls = std::make_unique<bool[]>(row.size());
  for (size_t i = 0; i < row.size(); ++i) {
    values[i] = row[i].value_or(0);
    nulls[i] = !row[i];
  }
  return PG(heap_form_tuple(description, values.data(), nulls.get()));
}

// The rows of a set-returning function, which then returns 0.
class ResultSet {
 public:
  explicit ResultSet(FunctionCallInfo fcinfo) : info_(reinterpret_cast<ReturnSetInfo*>(fcinfo->resultinfo)) {
    PG(InitMaterializedSRF(fcinfo, 0));
  }
  void add(const std::vector<Value>& row) const {
    HeapTuple tuple = form_tuple(info_->setDesc, row);
    PG(tuplestore_puttuple(info_->setResult, tuple));
  }

 private:
  ReturnSetInfo* info_;
};

}  // namespace pg_trickle::pg
