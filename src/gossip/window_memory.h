#pragma once

// One rank's values in a window, and the arithmetic of its messages. This file does no networking.
// A rank has the window's tensor x, and one slot for each source, which holds what that source
// sent.
//
// Under a lossy codec, a slot holds only an approximate copy of its source's tensor. The tensor
// minus the copy is called the lag. A plain weighted sum of such slots would drop the lag from the
// ranks' mean in every round. So an update that averages takes CHOCO's step, as `Gossip::average`
// does. Each rank adds back the lag of its own copies, and moves only `consensus_rate` of the way,
// which keeps coarse codecs stable.

#include "codec/delta.h"
#include "thinwire/gossip/window.h"
#include "thinwire/transport/buffer.h"

namespace thinwire::gossip {

/// The values of a put, an accumulate or a get.
///
/// Under a lossy codec, both ends of an edge keep the same copy of what was sent, and only the
/// difference from that copy travels. Whenever the copies might differ, the sender restarts the
/// delta stream, so a copy is never wrong.
struct WindowMessage {
  /// The `base_version` of a message that is not a difference from a copy.
  static constexpr std::uint64_t kNoBase = ~std::uint64_t{0};

  struct Metadata {
    auto fields() { return std::tie(weight, p, base_version); }

    double weight = 1;  ///< The receiver multiplies the values by this.
    double p = 0;       ///< Push-sum's p, already multiplied by the weight.
    /// The number of differences in the copy to which this difference is added.
    std::uint64_t base_version = kNoBase;
  };

  Metadata meta;
  Buffer values;  ///< An encoded tensor.
};

/// A window's tensor, slots, copies and residuals on one rank.
class WindowMemory {
 public:
  /// The part of a put, an accumulate or a get that concerns one neighbour.
  struct Delivery {
    int peer;
    double weight;
    Codec codec;
    double rate = 1;       ///< The step size of a lossy accumulate under push-sum.
    bool arrived = false;  ///< Whether the destination has acknowledged the message.
    WindowMessage::Metadata meta;
    /// The new error-feedback residual, which is kept only if the message arrives.
    std::optional<Array> residual;
  };

  WindowMemory(TensorView x, const std::vector<int>& sources, const WindowOptions& options,
               std::uint64_t seed);

  const TensorView& x() const { return x_; }
  double p() const { return local_.p; }
  std::map<int, std::uint64_t> versions() const;

  /// Under push-sum, whether p is so small that sending more would let the tensor underflow.
  bool near_underflow() const;

  /// Returns a message for each delivery of a put or an accumulate.
  std::vector<WindowMessage> encode_messages(const TensorView& t, std::vector<Delivery>& deliveries,
                                             bool accumulates);
  /// Updates `t`, p and the copies, once all deliveries have arrived or failed.
  void finish_send(const TensorView& t, double self_weight, std::vector<Delivery>& deliveries,
                   bool accumulates);
  /// Applies a put or an accumulate to the source's slot. A malformed message throws before
  /// anything has changed.
  void receive(int source, const WindowMessage& message, const Codec& codec, bool accumulates);

  /// The three steps of a get: the reader reports the version of its copy, the owner encodes its
  /// tensor, and the reader applies the response.
  std::uint64_t fetched_version(int source) const;
  WindowMessage encode_for_reader(int reader, const Codec& codec, std::uint64_t reader_version);
  void receive_fetched(const Delivery& delivery, WindowMessage message);

  /// Combines the tensor and the slots. `options.round` must be set, and `by_topology` says whether
  /// it came from the topology.
  void update(const UpdateOptions& options, bool by_topology);

  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  /// What is stored for a peer. The order must match the names in `name_of`.
  enum class Kind : std::uint8_t {
    kSlot,      ///< A source's slot.
    kSent,      ///< The sender's copy of what it has put or accumulated.
    kReceived,  ///< The receiver's copy of the same.
    kServed,    ///< The owner's copy of what a reader has fetched.
    kFetched,   ///< The reader's copy of the same.
    kResidual,  ///< The error-feedback residual of accumulates.
    kLag,       ///< The tensor minus the destination's copy, at the last put or get.
    kIncoming,  ///< The `LastTransfer` into a slot.
    kOutgoing   ///< The `LastTransfer` to a destination.
  };
  using Key = std::pair<Kind, int>;  ///< The kind and the peer.

  /// A slot, a residual, a lag, or one end of a delta stream. A slot's `count` is its version.
  struct PeerBuffer : DeltaCoder {
    const TensorView& values() const { return reference.view(); }

    double p = 0;
  };

  /// The last put or get on an edge: its weight, and its codec's `consensus_rate`.
  struct LastTransfer {
    double weight = 1;
    double rate = 1;
  };
  /// The scalars that belong to no peer: the "own" record of the saved state.
  struct LocalState {
    double p = 1;
    std::uint64_t seeds_drawn = 0;  ///< How many codec seeds have been drawn.
    double scale = 1;  ///< The factor by which the last put scaled x. An update resets it.
    /// Whether an update into another tensor has used the `kOutgoing` transfers.
    bool updated = false;
  };

  /// These two convert between keys and the names of records in the saved state.
  static std::string name_of(Key key);
  static Key key_of(const std::string& name);
  Array zeros() const;
  /// Returns the buffer for `key`, creating it as zeros if needed.
  PeerBuffer& buffer(Key key);
  const TensorView& scratch();
  TensorView on_own_stream(const TensorView& t) const;

  Buffer encode_full(const TensorView& values, const Codec& codec);
  std::optional<WindowMessage> encode_delta(Key key, const Summand& values, const Codec& codec,
                                            std::uint64_t seed);
  std::optional<WindowMessage> encode_put_or_get(Key copy, const TensorView& t, const Codec& codec,
                                                 double weight);
  std::optional<WindowMessage> encode_with_feedback(const TensorView& t, Delivery& delivery);
  void apply_to_slot(Key key, const WindowMessage& message, const Codec& codec, bool accumulates);
  /// Drops the lags and the outgoing transfers, once an update has accounted for them.
  void clear_outgoing();
  topology::Round damped_round(topology::Round round) const;
  std::vector<Summand> lag_terms(const topology::Round& round) const;

  const TensorView x_;
  const bool push_sum_;
  std::uint64_t seed_;
  LocalState local_;
  std::map<Key, PeerBuffer> buffers_;
  /// A `kIncoming` entry for each slot, and a `kOutgoing` entry for each destination that got x
  /// since the last update.
  std::map<Key, LastTransfer> transfers_;
  std::optional<Array> scratch_;
};

}  // namespace thinwire::gossip
