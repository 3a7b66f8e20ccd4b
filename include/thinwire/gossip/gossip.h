#pragma once

#include "thinwire/collective/group.h"
#include "thinwire/gossip/schedules.h"
#include "thinwire/gossip/window.h"

namespace thinwire {

struct AverageOptions {
  /// By default, that of the topology.
  std::optional<topology::Round> round;
  /// Whether a round with destinations first makes sure, with all ranks, that each is expected
  /// wherever it sends. Without that, a mistake ends in a timeout.
  bool check = true;
  /// In place of each part's own codec, on the edge from one rank to another. Equal on all ranks.
  std::map<std::pair<int, int>, Policy> edge_codecs;
  /// Under a lossy codec, the share of the full step that is taken. By default, `consensus_rate`.
  std::optional<double> rate;
};

struct GatherOptions {
  /// Both or neither. By default they are those of the topology.
  std::optional<std::vector<int>> src;
  std::optional<std::vector<int>> dst;
  bool check = true;
  /// The length of each source's first axis. By default, that of this rank's.
  std::optional<Sizes> sizes;
};

/// A share of the full step at which averaging converges, when only differences through this codec
/// are sent: 1 for a fine codec, and less for a coarse one.
double consensus_rate(const Codec& codec, const Shape& shape);

/// Averaging with a few neighbours. Calls are collective, except for `pair_average`, but a rank
/// waits for its neighbours alone. They end in the order in which they started, and one that fails
/// ends the group, as any of its operations does.
///
/// Under a lossy codec this is CHOCO (Koloskova et al., 2019). Both ends of an edge keep a copy of
/// the sender's tensor, under the part's key, and only the difference from that is sent.
class Gossip {
 public:
  /// Unless it is `weighted`, only the topology's edges count.
  Gossip(const Group& group, const Topology& topology, bool weighted = true);
  explicit Gossip(const Group& group) : Gossip(group, topology::exponential(group.size())) {}

  /// Ends once all ranks are known to have the same topology. No call need wait for it.
  Future ready() const;
  /// Refused while a window lives, unless it changes no entry.
  Future set_topology_async(const Topology& topology, bool weighted = true);
  /// For `hierarchical_average`. Its ranks are the hosts.
  Future set_host_topology_async(const Topology& topology, bool weighted = true);
  Topology topology() const;
  std::optional<Topology> host_topology() const;
  /// The state of lossy codecs.
  Streams& streams();

  Future average_async(std::vector<Part> parts, const AverageOptions& options = {});
  /// Each host's mean is averaged between the hosts, and all its ranks get the result. The options
  /// count hosts in place of ranks, and codecs apply between them.
  Future hierarchical_average_async(std::vector<Part> parts, const AverageOptions& options = {});
  /// Between two ranks that name each other.
  Future pair_average_async(std::vector<Part> parts, int partner, double self_weight = 0.5,
                            double partner_weight = 0.5, std::optional<double> rate = {});
  /// The part's `out` gets the sources' tensors, joined along the first axis.
  Future all_gather_async(Part part, const GatherOptions& options = {});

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

  /// A collective that lets the neighbours write beside `x` and read it, until the window is freed.
  /// It returns at once, and the window's calls wait for the other ranks.
  Window window(const std::string& name, TensorView x, const WindowOptions& options = {});
  /// The names of those that live, sorted.
  std::vector<std::string> windows() const;

  /// As `Group::wait`.
  void wait(const Future& future) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

enum class Side : std::uint8_t { kSources, kDestinations };

/// A collective in which each rank gives its neighbours on one side, and learns the whole graph,
/// with the weights of a plain mean. `waiter` is as in `Group::split`.
Topology infer_topology(Group& group, const std::vector<int>& neighbours, Side side,
                        const std::function<void(const Future&)>& waiter = {});

}  // namespace thinwire
