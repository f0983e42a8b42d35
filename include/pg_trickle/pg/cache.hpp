// The one kind of per-process cache: an entry lasts until something that it depends on is invalidated.
#pragma once

#include "pg_trickle/pg/scope.hpp"

namespace pg_trickle::pg {

// What a value was derived from. Make it before reading the catalogs, so that an invalidation that arrives
// meanwhile counts.
class Watch {
 public:
  void relation(Oid relid) { slots_.push_back(slot_of(relid)); }
  // A row of pg_type or pg_namespace.
  void row(int system_cache, Oid oid);
  // Functions, operators, roles and the like. Any new one can change what a name means or may do.
  void definitions();
  void publications();
  void add(const Watch& other) { slots_.insert(slots_.end(), other.slots_.begin(), other.slots_.end()); }

  // Whether none of it has been invalidated since this was made.
  [[nodiscard]] bool is_current() const { return checked_at_ == clock || recheck(); }

  static void register_callbacks();

 private:
  // Objects share slots, which at worst makes an entry load again.
  static constexpr uint16 kSlots = 4093;
  enum : uint16 { Everything = kSlots, Definitions, Publications, End };

  static uint16 slot_of(uint32 key) { return key % kSlots; }
  static void invalidate(uint16 slot) { invalidated_at[slot] = ++clock; }
  bool recheck() const;

  static inline uint64 clock = 1;
  static inline std::array<uint64, End> invalidated_at{};

  std::vector<uint16> slots_{Everything};
  mutable uint64 checked_at_ = clock;
};

template <class Key, class Value>
class Cache {
 public:
  // `load(Watch&)` says what its result depends on.
  template <class Load>
  Value get(const Key& key, Load load) {
    if (const auto known = entries_.find(key); known != entries_.end() && known->second.first.is_current())
      return known->second.second;
    Watch watch;
    Value value = load(watch);
    // Entries for dropped objects are never asked for again.
    if (entries_.size() >= sweep_at_) {
      std::erase_if(entries_, [](const auto& entry) { return !entry.second.first.is_current(); });
      sweep_at_ = 2 * entries_.size() + 64;
    }
    entries_.insert_or_assign(key, std::pair(std::move(watch), value));
    return value;
  }

 private:
  std::map<Key, std::pair<Watch, Value>> entries_;
  size_t sweep_at_ = 0;
};

}  // namespace pg_trickle::pg
