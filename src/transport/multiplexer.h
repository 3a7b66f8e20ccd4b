#pragma once

// Shares one engine's connections among several groups.

#include <atomic>
#include <map>
#include <optional>
#include <vector>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// Lets a group and the groups split from it share one engine. Each group gets its own transport,
/// which puts the group's id in the high bits of each tag, and which the group can close without
/// disturbing the others.
class Multiplexer final : public std::enable_shared_from_this<Multiplexer>, Transport::Receiver {
 public:
  /// A group's own tags are below 2^kTagBits - 1.
  static constexpr int kTagBits = 10;
  static constexpr std::uint32_t kMaxGroups = 1U << 20;

  Multiplexer(std::unique_ptr<Transport> engine, int size);

  /// Returns the transport of the group `group_id`. `members` are ranks of the engine, all of which
  /// must open the same id, and `rank` is this rank's index among them. Frames that arrive for the
  /// group before its transport starts are dropped. Any thread may call this.
  std::unique_ptr<Transport> open(std::uint32_t group_id, std::vector<int> members, int rank);
  /// The group id after the last one that was opened. Any thread may call this.
  std::uint32_t first_unused() const { return first_unused_; }

 private:
  class GroupTransport;

  void on_frame(int peer, Frame frame) override;
  void on_activity() override;
  void on_closed(int peer, const std::string& why) override;

  struct Connection {
    int users = 0;                        // How many groups have this connection open.
    std::uint64_t whole_frame_bytes = 0;  // Bytes received in whole frames.
    std::optional<std::string> close_reason;
  };

  std::unique_ptr<Transport> engine_;
  const BufferPool pool_;
  bool started_ = false;
  std::vector<Connection> connections_;
  std::map<std::uint32_t, GroupTransport*> groups_;  // By group id.
  std::atomic<std::uint32_t> first_unused_ = 0;
};

}  // namespace thinwire
