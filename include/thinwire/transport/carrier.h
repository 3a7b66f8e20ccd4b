#pragma once

// The interface through which another communication library carries large payloads.

#include <optional>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// The chunk size, in bytes, for a carrier that calls into another library for each message. Chunks
/// of this size make up for the cost of the call.
inline constexpr std::size_t kCarriedChunkBytes = std::size_t{256} << 10;

/// A faster path for the payloads (`Frame::body`) of large frames: shared memory, MPI, or a PyTorch
/// process group.
///
/// Each payload is first announced over the built-in connection, which also carries the small
/// frames and the heartbeats, and fixes the order of all frames. So a carrier is told of every
/// payload that it must receive, and need not detect a peer's death. Every call to or from a
/// carrier happens on the event loop.
class Carrier {
 public:
  /// The callbacks by which a carrier reports its transfers. For each peer, sends must complete in
  /// order, and so must receives. A carrier may call these from inside `send` and `receive`, except
  /// `on_progress`.
  class Listener {
   public:
    /// The oldest unfinished send to `peer` has completed.
    virtual void on_sent(int peer) = 0;
    /// The oldest unfinished receive from `peer` has completed, with the payload `body`.
    virtual void on_received(int peer, Buffer body) = 0;
    /// A transfer to or from `peer` has failed for the reason `why`. The peer is then disconnected.
    virtual void on_broken(int peer, const std::string& why) = 0;
    /// Delivers what has completed for `peer`. It must follow any `on_sent` and `on_received` calls
    /// that were made outside `send` and `receive`.
    virtual void on_progress(int peer) = 0;

   protected:
    ~Listener() = default;
  };

  /// The destructor must keep the buffers of unfinished transfers alive for as long as the
  /// underlying library may touch them.
  virtual ~Carrier() = default;

  /// Called once, before any transfer, with the event loop and the `listener` to report to.
  virtual void start(EventLoop& loop, Listener& listener) = 0;
  /// Returns whether this rank can receive payloads from `peer` through the carrier.
  virtual bool hears(int /*peer*/) const { return true; }
  /// Returns the pool from which payloads should be allocated.
  virtual BufferPool pool() const { return {}; }

  /// Starts to send the payload `body` to `peer`.
  /// @return A ticket, which is any value that the peer's `receive` needs, such as a slot number.
  ///     An empty result declines the payload, which then goes over the built-in connection. Only a
  ///     payload in host memory may be declined.
  virtual std::optional<std::uint64_t> send(int peer, const Buffer& body) = 0;
  /// Starts to receive a payload of `size` bytes from `peer`. `ticket` is the result of the peer's
  /// `send`. It has come over the network, so the carrier must validate it.
  virtual void receive(int peer, std::size_t size, std::uint64_t ticket) = 0;
};

/// Makes `endpoint` send the payloads of its large frames through `carrier`. Every rank must call
/// this, and a rank that has no carrier passes null.
void offload(Endpoint& endpoint, std::unique_ptr<Carrier> carrier);

}  // namespace thinwire
