// Gossip on a device must give the bits that it gives on the host, even in a mixed job.

#include "device.h"

namespace thinwire::test {
namespace {

constexpr int kRanks = 3;

class DeviceGossip : public DeviceTest {
 protected:
  /// Runs `body` with all tensors on the host, then with those of ranks 0 and 1 on the device.
  template <class Body>
  void expect_same_as_host(Body body) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat64}) {
      std::vector<Bytes> results[2];
      for (const bool on_device : {false, true}) {
        std::vector<TensorView> xs;
        for (int rank = 0; rank < kRanks; ++rank) {
          const TensorView x = on_host(normal(60 * 90, rank), dtype, {60, 90});
          xs.push_back(on_device && rank < 2 ? to_device(x) : x);
        }
        gpu::runtime().synchronize(place);
        std::vector<Group> groups = local_groups(kRanks, {.chunk_bytes = 4096});
        std::vector<Gossip> gossips;
        gossips.reserve(kRanks);
        for (const Group& group : groups) gossips.emplace_back(group, topology::star(kRanks));
        body(gossips, xs);
        for (const TensorView& x : xs) results[on_device].push_back(bytes_of(x));
      }
      EXPECT_TRUE(results[0] == results[1]) << dtype_name(dtype);
      EXPECT_FALSE(results[0][0] == bytes_of(on_host(normal(60 * 90, 0), dtype)));
    }
  }

  template <class Start>
  static void run_on_all_ranks(Start start) {
    std::vector<Future> futures;
    futures.reserve(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) futures.push_back(start(rank));
    for (const Future& future : futures) future.wait();
  }
};

TEST_P(DeviceGossip, Average) {
  expect_same_as_host([](std::vector<Gossip>& gossips, const std::vector<TensorView>& xs) {
    for (int round = 0; round < 2; ++round)
      run_on_all_ranks([&](int rank) {
        return gossips[rank].average_async({{xs[rank], codec(), "x"}});
      });
  });
}

TEST_P(DeviceGossip, Gather) {
  expect_same_as_host([](std::vector<Gossip>& gossips, const std::vector<TensorView>& xs) {
    run_on_all_ranks([&](int rank) {
      return gossips[rank].all_gather_async(
          {xs[rank].rows(0, 30), codec(), "x", xs[rank].rows(30, 30)},
          {std::vector{(rank + 1) % kRanks}, std::vector{(rank + 2) % kRanks}});
    });
  });
}

TEST_P(DeviceGossip, Windows) {
  expect_same_as_host([](std::vector<Gossip>& gossips, const std::vector<TensorView>& xs) {
    std::vector<Window> windows;
    windows.reserve(kRanks);
    for (int rank = 0; rank < kRanks; ++rank)
      windows.push_back(gossips[rank].window("w", xs[rank], {.push_sum = true}));
    run_on_all_ranks([&](int rank) {
      return windows[rank].accumulate_async(xs[rank], {{}, 0.3, codec()});
    });
    run_on_all_ranks([&](int rank) { return windows[rank].collect_async(); });
    run_on_all_ranks([&](int rank) { return windows[rank].get_async({.codec = codec()}); });
    run_on_all_ranks([&](int rank) { return windows[rank].update_async(); });
    run_on_all_ranks(
        [&](int rank) { return windows[rank].put_async(xs[rank], {.codec = codec()}); });
    for (Window& window : windows) window.load_state_dict(window.state_dict());
    run_on_all_ranks([&](int rank) { return windows[rank].update_async(); });
    run_on_all_ranks([&](int rank) { return windows[rank].free_async(); });
  });
}

INSTANTIATE_ON_DEVICES(DeviceGossip, "none", "int8", "eden2", "topk", "uniform8", "lowrank:rank=2");

}  // namespace
}  // namespace thinwire::test
