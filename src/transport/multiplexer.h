#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <vector>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// Lets a group and those split from it share one engine. Each gets a transport of its own, whose
/// frames carry its number in their tags, and which it can close without disturbing the others.
class Multiplexer final : public std::enable_shared_from_this<Multiplexer>, Transport::Receiver {
 public:
  /// A group's own tags are below 2^kTagBits - 1.
  static constexpr int kTagBits = 10;
  static constexpr std::uint32_t kMostGroups = 1U << 20;

  Multiplexer(std::unique_ptr<Transport> engine, int size);

  /// These two may be called from any thread. `members` are ranks of the engine, and all of them
  /// must open the same number. What comes for it before its transport starts is dropped.
  std::unique_ptr<Transport> open(std::uint32_t number, std::vector<int> members, int rank);
  std::uint32_t first_unused() const { return first_unused_; }

 private:
  class Port;

  void on_frame(int peer, Frame frame) override;
  void on_activity() override;
  void on_closed(int peer, const std::string& why) override;

  struct Connection {
    int users = 0;
    std::uint64_t taken = 0;
    std::optional<std::string> closed;  // Why.
  };

  std::unique_ptr<Transport> engine_;
  const BufferPool pool_;
  bool started_ = false;
  std::vector<Connection> connections_;
  std::map<std::uint32_t, Port*> ports_;
  std::atomic<std::uint32_t> first_unused_ = 0;
};

}  // namespace thinwire
