// Any bytes are refused as malformed, or decode to entries and values that lie within them.
#include "pg_trickle/capture/record.hpp"

#include <cstdlib>

#include "pg_trickle/capture/entry.hpp"

namespace {

void require_within(std::string_view part, std::string_view whole) {
  if (!part.empty() &&
      (part.data() < whole.data() || part.data() + part.size() > whole.data() + whole.size()))
    std::abort();
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace pg_trickle::capture;
  try {
    EntryCodec codec;
    RecordReader reader;
    for (ByteReader row({data, size}); !row.at_end();) {
      const std::string_view record = codec.take(row).record;
      require_within(record, {data, size});
      reader.open(record);
      for (Change change{}; (change = reader.next()) != Change::None;) {
        for (const RecordValue& value : change == Change::Insert ? reader.after() : reader.before()) {
          require_within(value.bytes, record);
          require_within(value.pointer, record);
        }
      }
    }
  } catch (const std::out_of_range&) {
    return 0;
  }
  return 0;
}
