// The intake holds all sources' entries together, and each reader of each source wants a few of every page.
// So a process decodes a page once, and keeps its entries sorted by source.
//
// The intake is logged, so any change to a page's rows gives it an LSN that no other contents have had, even
// after a truncation. Only where the entries are is kept: their records, and whether their rows are visible,
// are read from the page each time.
#pragma once

#include "pg_trickle/capture/segment.hpp"

namespace pg_trickle::capture {

struct DecodedPage {
  struct Place {
    Entry entry;  // without its record
    OffsetNumber row;
    uint16 start;  // of the record, within the page
    uint16 length;

    [[nodiscard]] int64 source() const { return entry.source; }
  };

  XLogRecPtr version = InvalidXLogRecPtr;
  int64 oldest_writer = PG_INT64_MAX;
  int64 newest_writer = 0;
  std::vector<Place> places{};  // by source, and then in the order written
};

class DecodedPages {
 public:
  [[nodiscard]] const DecodedPage* find(Oid segment, BlockNumber page, XLogRecPtr version) {
    const auto found = pages_.find({segment, page});
    if (found == pages_.end()) return nullptr;
    if (found->second.version == version) return &found->second;
    // The segment has probably been recycled, and then the later pages are no use either.
    forget(found, pages_.upper_bound({segment, MaxBlockNumber}));
    return nullptr;
  }

  // Making room would only throw out what the next reader is about to want.
  [[nodiscard]] bool has_room() const { return bytes_ < kMostBytes; }

  const DecodedPage* add(Oid segment, BlockNumber page, DecodedPage decoded) {
    std::ranges::stable_sort(decoded.places, {}, &DecodedPage::Place::source);
    decoded.places.shrink_to_fit();
    bytes_ += size_of(decoded);
    return &(pages_[{segment, page}] = std::move(decoded));
  }

  void keep_only(const std::vector<Oid>& segments) {
    for (auto first = pages_.begin(); first != pages_.end();) {
      const Oid segment = first->first.first;
      const auto end = pages_.upper_bound({segment, MaxBlockNumber});
      if (std::ranges::count(segments, segment) == 0) forget(first, end);
      first = end;
    }
  }

 private:
  using Pages = std::map<std::pair<Oid, BlockNumber>, DecodedPage>;
  static constexpr size_t kMostBytes = size_t{2} << 20;

  static size_t size_of(const DecodedPage& page) {
    return sizeof page + page.places.size() * sizeof(DecodedPage::Place);
  }

  void forget(Pages::iterator first, Pages::iterator end) {
    for (; first != end; first = pages_.erase(first)) bytes_ -= size_of(first->second);
  }

  Pages pages_;
  size_t bytes_ = 0;
};

}  // namespace pg_trickle::capture
