#pragma once

#include "swarm/self.h"

namespace thinwire::p2p {

/// As it travels. A lifetime counts from its arrival, so no clocks need agree.
struct Record {
  auto fields() { return std::tie(subkey, value, writer, sequence, lifetime); }

  std::string subkey;
  std::string value;
  Id writer{};
  std::uint64_t sequence = 0;  ///< Among its writer's.
  Duration lifetime{};
};

/// The records under one key. For each subkey, the one that expires last prevails.
class Shelf {
 public:
  /// A shelf has to fit one message.
  static constexpr std::size_t kMaxBytes = std::size_t{4} << 20;

  /// Returns whether it now has that record.
  bool put(const Record& record, Duration now);
  std::vector<Record> live(Duration now) const;
  void expire(Duration now);
  std::size_t bytes() const { return bytes_; }

 private:
  struct Held {
    Record record;
    Duration expiry;
  };

  std::map<std::string, Held> held_;
  std::size_t bytes_ = 0;
};

}  // namespace thinwire::p2p
