#pragma once

// One rank's values in a window, and the arithmetic of its messages. It knows no network.
//
// Under a lossy codec a slot holds a copy that lags behind its source's tensor. A plain weighted
// sum of such slots would lose the lag from the ranks' mean in every round. So an update that
// averages takes CHOCO's step, as `Gossip::average` does: each rank adds back the lag of its own
// copies, and moves only `consensus_rate` of the way, which keeps coarse codecs stable.

#include "codec/delta.h"
#include "thinwire/gossip/window.h"
#include "thinwire/transport/buffer.h"

namespace thinwire::gossip {

/// Under a lossy codec, the ends of an edge keep the same copy of what was sent, and only the
/// difference from it travels. After any doubt the sender begins anew, so a copy is never wrong.
struct Parcel {
  static constexpr std::uint64_t kWhole = ~std::uint64_t{0};

  struct Tag {
    auto fields() { return std::tie(weight, p, follows); }

    double weight = 1;  ///< By which the values are multiplied on arrival.
    double p = 0;       ///< With its weight in it.
    /// How many differences made the copy to which this one is added.
    std::uint64_t follows = kWhole;
  };

  Tag tag;
  Buffer values;  ///< An encoded tensor.
};

class WindowMemory {
 public:
  /// What a put or an accumulate has for one destination.
  struct Delivery {
    int peer;
    double weight;
    Codec codec;
    double rate = 1;
    bool arrived = false;
    Parcel::Tag tag;
    std::optional<Array> owed;  ///< What its codec has lost, for the next one to send.
  };

  WindowMemory(TensorView x, const std::vector<int>& sources, const WindowOptions& options,
               std::uint64_t seed);

  const TensorView& x() const { return x_; }
  double p() const { return own_.p; }
  std::map<int, std::uint64_t> versions() const;

  /// Under push-sum, whether p is so small that giving more away would let the tensor underflow.
  bool short_of_mass() const;

  /// The sender's side: a parcel for each delivery, and once all have arrived or failed, the rest.
  std::vector<Parcel> pack(const TensorView& t, std::vector<Delivery>& deliveries, bool adds);
  void settle(const TensorView& t, double self_weight, std::vector<Delivery>& deliveries,
              bool adds);
  /// The receiver's side. Bad bytes throw before anything has changed.
  void take(int source, const Parcel& parcel, const Codec& codec, bool adds);

  /// A get: the reader says what it has, the owner packs, and the reader takes.
  std::uint64_t fetched_from(int source) const;
  Parcel pack_for_reader(int reader, const Codec& codec, std::uint64_t fetched);
  void take_fetched(const Delivery& wanted, Parcel parcel);

  /// `options` has a round, and `by_topology` says whether that is the topology's.
  void update(const UpdateOptions& options, bool by_topology);

  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  enum class Use : std::uint8_t {
    kSlot,
    kSent,
    kReceived,
    kServed,
    kFetched,
    kOwed,
    kLag,
    kIn,
    kOut
  };
  using Key = std::pair<Use, int>;

  /// A slot, a residual, or one end of a delta-coded stream. A slot's `count` is its version.
  struct Cell : DeltaCoder {
    const TensorView& values() const { return reference.view(); }

    double p = 0;
  };

  /// The last put or get on an edge: its weight, and its codec's `consensus_rate`.
  struct Transfer {
    double weight = 1;
    double rate = 1;
  };
  /// The "own" record of the saved state.
  struct Own {
    double p = 1;
    std::uint64_t draws = 0;
    double scale = 1;      ///< By which a put has multiplied x since the last update.
    bool updated = false;  ///< Whether an update into another tensor has used the `kOut` transfers.
  };

  static std::string name_of(Key key);
  static Key key_of(const std::string& name);
  Array zeros() const;
  Cell& cell(Key key);
  const TensorView& scratch();
  TensorView here(const TensorView& t) const;

  Buffer encoded(const TensorView& values, const Codec& codec);
  std::optional<Parcel> pack_difference(Key copy, const Summand& values, const Codec& codec,
                                        std::uint64_t seed);
  std::optional<Parcel> pack_put_or_get(Key copy, const TensorView& t, const Codec& codec,
                                        double weight);
  std::optional<Parcel> pack_with_feedback(const TensorView& t, Delivery& delivery);
  void store(Key copy, const Parcel& parcel, const Codec& codec, bool adds);
  void forget_outgoing();
  topology::Round damped(topology::Round round) const;
  std::vector<Summand> lags(const topology::Round& round) const;

  const TensorView x_;
  const bool push_sum_;
  std::uint64_t seed_;
  Own own_;
  std::map<Key, Cell> cells_;
  /// `kIn` for each slot, and `kOut` for each destination that got x since the last update.
  std::map<Key, Transfer> transfers_;
  std::optional<Array> scratch_;
};

}  // namespace thinwire::gossip
