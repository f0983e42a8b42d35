// Any bytes are refused as cut short, or decode to values that account for every byte.
#include "pg_trickle/capture/record.hpp"

#include <cstdlib>

using pg_trickle::capture::RecordColumn;
using pg_trickle::capture::RecordReader;

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    RecordReader reader({data, size});
    size_t read = sizeof(uint16_t) + reader.columns().size() * sizeof(RecordColumn);
    for (RecordReader::Values values; reader.next(values) != 0;) {
      read += 1 + values.size();
      for (size_t i = 0; i < values.size(); ++i) {
        const std::optional<std::string_view>& value = values[i];
        if (!value) continue;
        const int width = reader.columns()[i].width;
        if (value->data() < data || value->data() + value->size() > data + size) std::abort();
        if (width >= 0 && value->size() != static_cast<size_t>(width)) std::abort();
        read += value->size() + (width < 0 ? sizeof(uint32_t) : 0);
      }
    }
    if (read != size) std::abort();
  } catch (const std::out_of_range&) {
    return 0;
  }
  return 0;
}
