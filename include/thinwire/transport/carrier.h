#pragma once

#include <optional>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// Worth its cost for each message, where that is a call into another library.
inline constexpr std::size_t kCarriedChunkBytes = std::size_t{256} << 10;

/// A faster way for the bodies of large frames: shared memory, MPI, or a PyTorch process group.
///
/// Each body is first announced over the built-in connection, which also keeps the small frames,
/// the heartbeats and the order of it all. So a carrier is told of every body that it is to
/// receive, and need not notice a peer's death. Every call, in either direction, happens on the
/// event loop.
class Carrier {
 public:
  /// For each peer, sends end in order, and so do receipts. These may be called from `send` and
  /// `receive`, except `on_progress`, which has to follow the calls that were not.
  class Listener {
   public:
    virtual void on_sent(int peer) = 0;
    virtual void on_received(int peer, Buffer body) = 0;
    virtual void on_broken(int peer, const std::string& why) = 0;
    virtual void on_progress(int peer) = 0;

   protected:
    ~Listener() = default;
  };

  /// It must keep the buffers of unfinished transfers for as long as they may be touched.
  virtual ~Carrier() = default;

  virtual void start(EventLoop& loop, Listener& listener) = 0;
  /// Whether this rank can take bodies from `peer`.
  virtual bool hears(int /*peer*/) const { return true; }
  /// Where bodies are best made.
  virtual BufferPool pool() const { return {}; }

  /// Returns what the peer's `receive` needs to know, or nothing to decline one on the host.
  virtual std::optional<std::uint64_t> send(int peer, const Buffer& body) = 0;
  /// `ticket` comes from outside.
  virtual void receive(int peer, std::size_t size, std::uint64_t ticket) = 0;
};

/// Has `carrier` take over the large frames of `endpoint`. Every rank must do the same, but one
/// that has no carrier passes null.
void offload(Endpoint& endpoint, std::unique_ptr<Carrier> carrier);

}  // namespace thinwire
