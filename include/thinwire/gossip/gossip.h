#pragma once

// Decentralised averaging, in which each rank talks only to its neighbours in a topology.

#include "thinwire/collective/group.h"
#include "thinwire/gossip/schedules.h"
#include "thinwire/gossip/window.h"

namespace thinwire {

/// Options of `Gossip::average` and `Gossip::hierarchical_average`.
struct AverageOptions {
  /// This rank's weights and neighbours for the call. By default, those of the topology.
  std::optional<topology::Round> round;
  /// For a round with destinations: whether all ranks first check that each sender is a source of
  /// its destinations, and the reverse. Without the check, a mistake ends in a timeout.
  bool check = true;
  /// Codecs for single edges, by (sender, receiver), in place of each part's own codec. All ranks
  /// must pass the same map.
  std::map<std::pair<int, int>, Policy> edge_codecs;
  /// Under a lossy codec, the fraction of the full averaging step that is taken: above 0, and at
  /// most 1. By default, `consensus_rate`.
  std::optional<double> rate;
};

/// Options of `Gossip::all_gather`.
struct GatherOptions {
  /// The ranks to receive from and to send to. Give both or neither. By default, those of the
  /// topology.
  std::optional<std::vector<int>> src;
  std::optional<std::vector<int>> dst;
  bool check = true;  ///< As in `AverageOptions`. Used only if `src` and `dst` are given.
  /// The first dimension of each source's tensor. By default, that of this rank's tensor.
  std::optional<Sizes> sizes;
};

/// Returns a fraction of the full step at which averaging converges, if only differences encoded
/// with `codec` are sent: 1 for a fine codec, and less for a coarse codec. The tensor's `shape`
/// matters only for "lowrank".
double consensus_rate(const Codec& codec, const Shape& shape);

/// Averaging with a few neighbours. All ranks make the same calls in the same order, except for
/// `pair_average`, but a rank waits only for its neighbours. Calls end in the order in which they
/// started.
///
/// Under a lossy codec this is CHOCO (Koloskova et al., 2019). Both ends of an edge keep a copy of
/// the sender's tensor, under the part's key, and only the difference from that copy is sent.
///
/// Errors are as in `Group`. A call throws `std::invalid_argument` for an invalid argument or a
/// closed group. Waiting for its future throws `MismatchError`, `PeerLostError` or `TimeoutError`,
/// and such a failure ends the group.
class Gossip {
 public:
  /// A collective that sets the first topology, as `set_topology_async` does, without waiting.
  Gossip(const Group& group, const Topology& topology, bool weighted = true);
  /// Uses the topology `topology::exponential(group.size())`.
  explicit Gossip(const Group& group) : Gossip(group, topology::exponential(group.size())) {}

  /// Returns a future that completes once all ranks are known to have the same topology. Other
  /// calls need not wait for it.
  Future ready() const;
  /// A collective that replaces the topology. While a window exists, no entry of the matrix may
  /// change.
  /// @param topology The same on all ranks, and of the group's size.
  /// @param weighted If false, only the edges count, as in `Topology::unweighted`.
  /// @return A future that completes once all ranks are known to have the same topology.
  Future set_topology_async(const Topology& topology, bool weighted = true);
  /// Like `set_topology_async`, for the topology of `hierarchical_average`, whose nodes are the
  /// hosts. All hosts must have the same number of ranks, with consecutive numbers.
  Future set_host_topology_async(const Topology& topology, bool weighted = true);
  /// Returns the topology as it was set, with its weights even if they are not used.
  Topology topology() const;
  /// Returns the host topology as it was set, or nothing if none was set.
  std::optional<Topology> host_topology() const;
  /// Returns the state of lossy codecs, for saving and loading.
  Streams& streams();

  /// Computes the weighted sum of each part and the sources' tensors, into the part's `out` or else
  /// in place. The tensors must be floating-point. Under a lossy codec, each part needs a key.
  Future average_async(std::vector<Part> parts, const AverageOptions& options = {});
  /// Takes the mean inside each host, averages those means between neighbouring hosts, and gives
  /// all ranks of a host the result. The options number hosts in place of ranks, and codecs apply
  /// only between hosts. Needs a host topology, or a round with destinations.
  Future hierarchical_average_async(std::vector<Part> parts, const AverageOptions& options = {});
  /// Averages between two ranks that name each other as `partner`. Other ranks do not take part.
  /// @param parts The tensors, as in `average_async`.
  /// @param partner The other rank.
  /// @param self_weight The weight of this rank's values.
  /// @param partner_weight The weight of the partner's values.
  /// @param rate As in `AverageOptions`.
  Future pair_average_async(std::vector<Part> parts, int partner, double self_weight = 0.5,
                            double partner_weight = 0.5, std::optional<double> rate = {});
  /// Concatenates the sources' tensors along the first dimension, into the part's `out`.
  Future all_gather_async(Part part, const GatherOptions& options = {});

  /// The blocking forms. Each starts its `_async` call, waits, and throws that call's errors.
  void set_topology(const Topology& topology, bool weighted = true) {
    wait(set_topology_async(topology, weighted));
  }
  void average(Part part, const AverageOptions& options = {}) {
    wait(average_async({std::move(part)}, options));
  }
  void hierarchical_average(Part part, const AverageOptions& options = {}) {
    wait(hierarchical_average_async({std::move(part)}, options));
  }
  void all_gather(Part part, const GatherOptions& options = {}) {
    wait(all_gather_async(std::move(part), options));
  }

  /// A collective that creates a window, through which the neighbours can write to slots beside `x`
  /// and read `x` until the window is freed. It returns at once, and the window's calls wait for
  /// the other ranks.
  /// @param name From 1 to 1024 bytes, the same on all ranks, and not that of an existing window.
  /// @param x A writable floating-point tensor, which must stay valid while the window exists.
  /// @param options The slots' initial values, and whether to use push-sum.
  Window window(const std::string& name, TensorView x, const WindowOptions& options = {});
  /// Returns the sorted names of the windows that exist.
  std::vector<std::string> windows() const;

  /// As `Group::wait`.
  void wait(const Future& future) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Which of a rank's neighbours a list holds.
enum class Side : std::uint8_t { kSources, kDestinations };

/// A collective that infers the whole graph from each rank's neighbours on one side.
/// @param group The ranks of the graph.
/// @param neighbours This rank's sources or destinations.
/// @param side Which of the two `neighbours` holds. All ranks must pass the same side.
/// @param waiter As in `Group::split`.
/// @return The graph, weighted so that each rank takes the plain mean of itself and its sources.
/// @throws std::invalid_argument if a neighbour does not exist, repeats, or is this rank. Also
///   throws the errors of any collective.
Topology infer_topology(Group& group, const std::vector<int>& neighbours, Side side,
                        const std::function<void(const Future&)>& waiter = {});

}  // namespace thinwire
