#pragma once

#include "swarm/roster.h"
#include "thinwire/swarm/swarm.h"

namespace thinwire::p2p {

/// Gets a peer into the run and keeps it there. It goes on dialling those that were lost, which is
/// how the sides of a partition find each other again.
class Membership {
 public:
  using Joined = std::function<void(const std::exception_ptr& error)>;

  /// `address` is where this peer believes that it can be dialled.
  Membership(Self& self, Calls& calls, Directory& directory, Roster& roster, SwarmOptions options,
             std::string address);

  void join(Joined joined);

 private:
  struct Missed {
    Duration since;
    Duration next_try;
  };

  void knock();
  void on_no_answer();
  void check_address(const Contact& entry);
  void enter(const std::optional<Contact>& entry, bool reachable);
  void finish(const std::exception_ptr& error);

  void miss(const std::string& address);
  void seek_missed();
  void find_relay(std::optional<Contact> relay = {});

  Self& self_;
  Calls& calls_;
  Directory& directory_;
  Roster& roster_;
  const SwarmOptions options_;
  const std::string address_;

  Joined joined_;
  Duration deadline_{};
  std::map<std::string, std::string> troubles_;  // By address, in this turn of knocking.
  bool admitted_ = false;
  bool is_entry_ = false;  // It is among its own initial peers.

  std::map<std::string, Missed> missed_;
  Calls::Watch relay_;
};

}  // namespace thinwire::p2p
