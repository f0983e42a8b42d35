// A record, with who wrote it and for which source. A segment's row holds one entry after another:
//
//   flags:u8 [transaction written] [source] [command] [changes] [offset] length record
//
// The fields are varints. Each is a difference from the entry before it, and is left out where that one
// predicts it. This header needs no server.
#pragma once

#include <algorithm>

#include "pg_trickle/capture/bytes.hpp"

namespace pg_trickle::capture {

struct Entry {
  // A Gap's record is its cause, and an Event's a TableEvent. Unreadable stands for entries of any source, by
  // this transaction or earlier ones. Any other value of `changes` is the number of source rows in the record
  // that this entry completes.
  enum Kind : int32_t { Continued = 0, Gap = -1, Event = -2, Unreadable = -3 };

  int64_t transaction = 0;  // top-level, with its epoch
  int64_t written = 0;      // within that transaction; in a segment, after the change
  int64_t source = 0;
  uint32_t command = 0;
  int32_t changes = 1;
  std::string_view record{};
  uint32_t offset = 0;  // of a piece, within its record
  bool operator==(const Entry&) const = default;
};

inline constexpr size_t kMaxEntryHeader = 1 + 7 * kMaxVarintBytes;

// Writes or reads the entries of one row, in order.
class EntryCodec {
 public:
  // Returns the end of what it wrote.
  char* put(char* out, const Entry& entry) {
    char* const start = out++;
    unsigned flags = 0;
    const auto field = [&](Flag flag, int64_t difference) {
      flags |= flag;
      out = put_varint(out, zigzag(difference));
    };
    if (entry.transaction != last_.transaction) {
      field(Transaction, entry.transaction - last_.transaction);
      field(Transaction, entry.written - last_.written);
    }
    if (entry.source != last_.source) field(Source, entry.source - last_.source);
    if (entry.command != next_command(flags)) field(Command, int64_t{entry.command} - next_command(flags));
    if (entry.changes != 1) field(Changes, entry.changes);
    if (entry.offset != 0) field(Offset, entry.offset);
    *start = static_cast<char>(flags);
    const int64_t written = (flags & Transaction) != 0 ? entry.written : last_.written;
    last_ = entry;
    last_.written = written;
    // std::ranges::copy would go byte by byte.
    return std::copy_n(entry.record.data(), entry.record.size(), put_varint(out, entry.record.size()));
  }

  // Throws Malformed where the row is malformed.
  const Entry& take(ByteReader& row) {
    const unsigned flags = row.byte();
    if (flags >= Offset << 1) malformed();
    const auto field = [&](Flag flag) { return (flags & flag) != 0 ? unzigzag(row.varint()) : 0; };
    last_.transaction += field(Transaction);
    last_.written += field(Transaction);
    last_.source += field(Source);
    last_.command = static_cast<uint32_t>(next_command(flags) + field(Command));
    last_.changes = (flags & Changes) != 0 ? static_cast<int32_t>(field(Changes)) : 1;
    last_.offset = static_cast<uint32_t>(field(Offset));
    last_.record = row.take(row.varint());
    return last_;
  }

 private:
  enum Flag : uint8_t { Transaction = 1, Source = 2, Command = 4, Changes = 8, Offset = 16 };

  // A transaction goes from one command to the next, and another is likely to be like it.
  [[nodiscard]] uint32_t next_command(unsigned flags) const {
    return last_.command + ((flags & Transaction) != 0 ? 0 : 1);
  }

  Entry last_;
};

}  // namespace pg_trickle::capture
