#pragma once

// One rank's values in a window, and the arithmetic of its messages. It knows no network.

#include "codec/arrays.h"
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
  double p() const { return p_; }
  std::map<int, std::uint64_t> versions() const;

  /// Under push-sum, whether p is so small that giving more away would let the tensor underflow.
  bool short_of_mass() const;

  /// The sender's side: a parcel for each delivery, and once all have arrived or failed, the rest.
  std::vector<Parcel> pack(const TensorView& t, std::vector<Delivery>& deliveries, bool adds);
  void settle(const TensorView& t, double self_weight, std::vector<Delivery>& deliveries,
              bool adds);
  /// The receiver's side. Bad bytes throw before anything has changed.
  void take(int source, const Parcel& parcel, bool adds);

  /// A get: the reader says what it has, the owner packs, and the reader takes.
  std::uint64_t fetched_from(int source) const;
  Parcel pack_for_reader(int reader, const Codec& codec, std::uint64_t fetched);
  void take_fetched(int source, Parcel parcel, double weight);

  void update(const topology::Round& round, bool reset, const std::optional<TensorView>& out);

  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  enum class Use : std::uint8_t { kSlot, kSent, kReceived, kServed, kFetched, kOwed };
  using Key = std::pair<Use, int>;

  struct Cell {
    Array values;
    double p = 0;
    std::uint64_t count = 0;  ///< A slot's version, or the differences in a copy.
  };

  static std::string name_of(Key key);
  Array zeros() const;
  Cell& cell(Key key);
  const TensorView& scratch();
  TensorView here(const TensorView& t) const;

  Buffer encoded(const TensorView& values, const Codec& codec);
  std::optional<Parcel> pack_difference(Key copy, const Summand& values, Codec codec,
                                        bool whole_first);
  std::optional<Parcel> pack_with_feedback(const TensorView& t, Delivery& delivery);
  void store(int source, Key copy, const Parcel& parcel, bool adds);

  const TensorView x_;
  const bool push_sum_;
  std::uint64_t seed_;
  double p_ = 1;
  std::uint64_t draws_ = 0;
  std::map<Key, Cell> cells_;
  std::optional<Array> scratch_;
};

}  // namespace thinwire::gossip
