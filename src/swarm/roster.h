#pragma once

#include "swarm/directory.h"

namespace thinwire::p2p {

/// A peer's part in one piece of shared work.
struct Standing {
  auto fields() { return std::tie(progress, offers_state, catching_up); }

  Progress progress;
  bool offers_state = false;
  bool catching_up = false;
};

struct Bandwidth {
  auto fields() { return std::tie(bytes_per_second, measured); }

  bool declared() const { return bytes_per_second && !measured; }

  std::optional<double> bytes_per_second;
  bool measured = false;
};

/// What a peer says of itself.
struct Card {
  auto fields() { return std::tie(contact, kind, label, bandwidth, stats, standings); }

  const Standing* standing(const std::string& key) const;

  Contact contact;
  PeerKind kind = PeerKind::kFull;
  std::string label;
  Bandwidth bandwidth;
  SwarmStats stats;
  std::map<std::string, Standing> standings;

  Duration age{};  ///< When it was read.
};

/// Who is in the run. Every peer renews its card under one key of the directory, once a beat. The
/// peer nearest to that key is the *host*: it has all cards at hand, and so it makes the groups.
/// When it goes, the next nearest has them already.
class Roster {
 public:
  Roster(Self& self, Calls& calls, Directory& directory);

  /// This peer's own. Follow a change that others should hear of soon by `announce`.
  Card card;
  Duration measured_at{};  ///< Of the card's bandwidth.

  /// `done` is called once this peer is known.
  void start(std::function<void()> done);
  void announce();
  void leave();
  SwarmStats stats() const;

  /// Those that are alive: by a new look, by the last one, and by this peer's own replica.
  void read(std::function<void(std::vector<Card>)> done);
  std::vector<Card> last_read() const;
  std::vector<Card> held() const;

  /// As far as this peer knows.
  std::optional<Contact> host() const;

 private:
  void renew(bool read, std::function<void()> done = {});
  std::vector<Card> alive(const std::vector<Record>& records, Duration since_read) const;
  Duration lifetime() const { return 2 * self_.patience; }

  Self& self_;
  Calls& calls_;
  Directory& directory_;
  const Id key_ = id_of_key("peers");
  std::vector<Contact> keepers_;
  std::vector<Record> last_read_;
  Duration read_at_{};
  Duration announced_at_{};
  bool announcing_ = false;
  bool listed_ = false;
};

}  // namespace thinwire::p2p
