#pragma once

// The DHT's records, and the rule that decides between two records with the same subkey.

#include "swarm/peer_context.h"

namespace thinwire::p2p {

/// A record as it is sent. `lifetime` counts from the record's arrival, so clocks need not agree.
struct Record {
  auto fields() { return std::tie(subkey, value, writer, sequence, lifetime); }

  std::string subkey;
  std::string value;
  Id writer{};
  std::uint64_t sequence = 0;  ///< Orders the records of one writer.
  Duration lifetime{};
};

/// The records under one DHT key. For each subkey, the record that expires last wins.
class RecordSet {
 public:
  /// A record set must fit in one message.
  static constexpr std::size_t kMaxBytes = std::size_t{4} << 20;

  /// Returns false if the record exceeds a limit or loses to the stored record.
  bool put(const Record& record, Duration now);
  /// Returns the unexpired records, each with its remaining lifetime.
  std::vector<Record> live(Duration now) const;
  void expire(Duration now);
  std::size_t bytes() const { return bytes_; }

 private:
  struct Entry {
    Record record;
    Duration expiry;
  };

  std::map<std::string, Entry> entries_;
  std::size_t bytes_ = 0;
};

}  // namespace thinwire::p2p
