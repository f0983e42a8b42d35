// Numbers in as few bytes as they need. This header needs no server.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace pg_trickle::capture {

// A varint has seven bits to a byte, lowest first. The eighth says that more follow.
inline constexpr unsigned kVarintBits = 7;
inline constexpr unsigned kVarintMore = 1U << kVarintBits;
inline constexpr size_t kMaxVarintBytes = 10;

// Makes numbers near zero small, whatever their sign.
constexpr uint64_t zigzag(int64_t value) {
  return (static_cast<uint64_t>(value) << 1) ^ static_cast<uint64_t>(value >> 63);
}
constexpr int64_t unzigzag(uint64_t value) { return static_cast<int64_t>((value >> 1) ^ -(value & 1)); }

// Returns the end of what it wrote.
inline char* put_varint(char* out, uint64_t value) {
  for (; value >= kVarintMore; value >>= kVarintBits) *out++ = static_cast<char>(value | kVarintMore);
  *out++ = static_cast<char>(value);
  return out;
}

struct Malformed : std::out_of_range {
  Malformed() : std::out_of_range("stored bytes are malformed") {}
};
[[noreturn]] inline void malformed() { throw Malformed(); }

// False if `parse` came upon malformed bytes. What cannot be read is a gap, and never an error.
template <class Parse>
bool well_formed(const Parse& parse) {
  try {
    parse();
  } catch (const Malformed&) {
    return false;
  }
  return true;
}

class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] bool at_end() const { return rest_.empty(); }

  std::string_view take(size_t count) {
    if (count > rest_.size()) malformed();
    const std::string_view taken(rest_.data(), count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint8_t byte() { return static_cast<uint8_t>(take(1)[0]); }

  uint64_t varint() {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < kMaxVarintBytes * kVarintBits; shift += kVarintBits) {
      const uint64_t next = byte();
      value |= (next & ~uint64_t{kVarintMore}) << shift;
      if (next < kVarintMore) return value;
    }
    malformed();
  }

 private:
  std::string_view rest_;
};

}  // namespace pg_trickle::capture
