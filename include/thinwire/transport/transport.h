#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "thinwire/core/event_loop.h"
#include "thinwire/transport/buffer.h"

namespace thinwire {

inline constexpr int kMaxGroupSize = 4096;
inline constexpr std::size_t kUsualChunkBytes = std::size_t{64} << 10;

struct Frame {
  static constexpr std::size_t kMaxSize = std::size_t{16} << 20;
  /// What a frame adds to the byte counts, beyond its body.
  static constexpr std::size_t kOverhead = 8;

  std::uint32_t tag = 0;
  Buffer body;
};

/// An engine: frames to and from each other rank, whole and in order. Flow control, heartbeats and
/// deadlines are built on top. Every call, in either direction, happens on the engine's event loop.
class Transport {
 public:
  class Receiver {
   public:
    virtual void on_frame(int peer, Frame frame) = 0;
    /// After a batch of frames has come in, or bytes have gone out: the time to act on it.
    virtual void on_activity() = 0;
    /// After the peer's last frame.
    virtual void on_closed(int peer, const std::string& why) = 0;

   protected:
    ~Receiver() = default;
  };

  /// Running totals for one peer, frames in part included.
  struct Counters {
    std::uint64_t queued = 0;
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
    std::uint64_t heard = 0;  ///< All that the connection has brought, whoever it was for.
  };

  virtual ~Transport() = default;

  /// Where the bodies of frames are best made. Any thread may ask.
  virtual BufferPool pool() const { return {}; }
  /// Begins to deliver. The receiver must outlive the transport.
  virtual void start(Receiver& receiver, const BufferPool& pool) = 0;
  /// Queues a frame. It never blocks, fails or calls the receiver.
  virtual void send(int peer, Frame frame) = 0;
  /// Starts on what is queued. Apart from `send`, so that small frames can share a system call.
  virtual void flush() = 0;
  /// Drops what is queued, and reports nothing more of this peer.
  virtual void disconnect(int peer) = 0;
  virtual Counters counters(int peer) = 0;
};

/// One rank's way into a group.
struct Endpoint {
  int rank = 0;
  int size = 1;
  std::shared_ptr<EventLoop> loop;
  std::unique_ptr<Transport> transport;

  std::string engine = "custom";
  /// For each rank, a label that those on one host share. If empty, each has a host of its own.
  std::vector<int> hosts;
  /// The size of message that suits the engine. It is the same on every rank.
  std::size_t chunk_bytes = kUsualChunkBytes;
  /// Told when an operation fails, after which peers may never answer.
  std::function<void()> on_failure;
  /// Told, on the event loop, when a peer falls silent and when it answers again. The built-in
  /// engines print that to standard error.
  std::function<void(const std::string& message)> warn;
};

}  // namespace thinwire
