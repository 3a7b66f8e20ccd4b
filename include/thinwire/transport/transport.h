#pragma once

// The interface between the collectives and an engine, which moves frames between ranks.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "thinwire/core/event_loop.h"
#include "thinwire/transport/buffer.h"

namespace thinwire {

/// The most ranks that a group can have.
inline constexpr int kMaxGroupSize = 4096;
/// The default size of the chunks into which tensors are cut.
inline constexpr std::size_t kUsualChunkBytes = std::size_t{64} << 10;

/// The unit that a transport delivers: a tag and a payload.
struct Frame {
  /// The largest payload, in bytes.
  static constexpr std::size_t kMaxSize = std::size_t{16} << 20;
  /// The bytes that a frame's header adds to the `Transport::Counters`.
  static constexpr std::size_t kOverhead = 8;

  std::uint32_t tag = 0;  ///< Chosen by the sender, and delivered unchanged.
  Buffer body;            ///< The payload.
};

/// The interface of an engine: it delivers frames to and from each other rank, whole and in order.
/// Flow control, heartbeats and deadlines are built on top. Every call to or from a transport
/// happens on its event loop.
class Transport {
 public:
  /// The callbacks by which a transport reports to the layer above.
  class Receiver {
   public:
    /// Delivers the next `frame` from `peer`.
    virtual void on_frame(int peer, Frame frame) = 0;
    /// Called after a batch of frames has arrived, or after bytes have been sent. This is the time
    /// for the receiver to do its work.
    virtual void on_activity() = 0;
    /// Called after the last frame from `peer`, with the reason `why` its connection closed.
    virtual void on_closed(int peer, const std::string& why) = 0;

   protected:
    ~Receiver() = default;
  };

  /// Running totals of bytes for one peer. Partly transferred frames count too.
  struct Counters {
    std::uint64_t queued = 0;    ///< Passed to `send`.
    std::uint64_t sent = 0;      ///< The part of `queued` that has left.
    std::uint64_t received = 0;  ///< Received for this transport.
    std::uint64_t heard = 0;     ///< Received on the underlying connection, for any group.
  };

  virtual ~Transport() = default;

  /// Returns the pool from which payloads should be allocated. Any thread may call this.
  virtual BufferPool pool() const { return {}; }
  /// Starts to deliver frames to `receiver`, which must outlive the transport. Incoming payloads
  /// may be allocated from `pool`.
  virtual void start(Receiver& receiver, const BufferPool& pool) = 0;
  /// Queues `frame` for `peer`. This never blocks, throws or calls the receiver.
  virtual void send(int peer, Frame frame) = 0;
  /// Starts to send the queued frames. This is separate from `send` so that small frames can share
  /// a system call.
  virtual void flush() = 0;
  /// Closes the connection to `peer` and drops its queued frames. The receiver gets no further
  /// calls about that peer.
  virtual void disconnect(int peer) = 0;
  /// Returns the byte counts for `peer`.
  virtual Counters counters(int peer) = 0;
};

/// One rank's connections to all other ranks, from which a `Group` is constructed.
struct Endpoint {
  int rank = 0;                     ///< This rank.
  int size = 1;                     ///< The group size.
  std::shared_ptr<EventLoop> loop;  ///< The event loop on which `transport` runs.
  std::unique_ptr<Transport> transport;

  std::string engine = "custom";  ///< The name that `Group::engine` reports.
  /// For each rank, a number that is equal for ranks on one host. If the vector is empty, each rank
  /// has its own host.
  std::vector<int> hosts;
  /// The chunk size, in bytes, that suits the engine. It must be the same on every rank.
  std::size_t chunk_bytes = kUsualChunkBytes;
  /// Called when an operation fails, after which the peers may never respond.
  std::function<void()> on_failure;
  /// Called on the event loop when a peer falls silent, and when the peer responds again. The
  /// built-in engines print the message to standard error.
  std::function<void(const std::string& message)> warn;
};

}  // namespace thinwire
