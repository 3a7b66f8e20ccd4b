// Collectives must give the same bits whether some ranks' tensors are on a device or none are.

#include "device.h"
#include "thinwire/transport/carrier.h"

namespace thinwire::test {
namespace {

using namespace std::chrono_literals;

// A fake for NCCL. It copies payloads from the sender's device memory to the receiver's.
class DeviceCarrier final : public Carrier {
 public:
  using Payloads = std::deque<Buffer>;

  explicit DeviceCarrier(Payloads& payloads) : payloads_(payloads) { pool_.device = 0; }

  void start(EventLoop& /*loop*/, Listener& listener) override { listener_ = &listener; }
  BufferPool pool() const override { return pool_; }

  std::optional<std::uint64_t> send(int peer, const Buffer& body) override {
    if (!body.on_device()) return std::nullopt;
    const Buffer& copy =
        payloads_.emplace_back(allocate_on_device(body.size(), 0), body.size(), true);
    gpu::runtime().copy(copy.data(), body.data(), body.size(), gpu::internal_stream(0));
    gpu::runtime().synchronize(gpu::internal_stream(0));
    listener_->on_sent(peer);
    return payloads_.size() - 1;
  }
  void receive(int peer, std::size_t /*size*/, std::uint64_t ticket) override {
    listener_->on_received(peer, std::move(payloads_.at(ticket)));
  }

 private:
  Payloads& payloads_;
  BufferPool pool_;
  Listener* listener_ = nullptr;
};

class MixedJob : public DeviceTest {
 protected:
  /// Makes a tensor of normally distributed values, on the host or the device as the rank requires.
  using MakeTensor = std::function<TensorView(Shape shape, DType dtype)>;
  using Start = std::function<std::vector<Future>(Group& group, const MakeTensor& make_tensor)>;

  // Returns the final bytes of every tensor that was made, and of each rank's codec state.
  std::vector<Bytes> run_two_rounds(int size, const GroupOptions& options, const Start& start,
                                    bool mixed) {
    Simulation job(size, options, {}, [&](Endpoint& endpoint) {
      if (mixed && use_carrier) offload(endpoint, std::make_unique<DeviceCarrier>(payloads));
    });
    std::vector<TensorView> tensors;
    for (int round = 0; round < 2; ++round) {
      std::vector<Future> futures;
      for (Group& group : job.ranks) {
        const MakeTensor make_tensor = [&](const Shape& shape, DType dtype) {
          const TensorView x = on_host(normal(count_of(shape), tensors.size()), dtype, shape);
          return tensors.emplace_back(mixed && group.rank() % host_rank_period != 1 ? to_device(x)
                                                                                    : x);
        };
        for (const Future& future : start(group, make_tensor)) futures.push_back(future);
      }
      for (const Future& future : futures) job.ranks[0].wait(future);
    }
    std::vector<Bytes> all;
    all.reserve(tensors.size());
    for (const TensorView& x : tensors) all.push_back(bytes_of(x));
    for (Group& group : job.ranks) {
      for (auto& [key, record] : group.streams().state_dict().streams)
        all.push_back(std::move(record));
    }
    return all;
  }

  void expect_same_as_host(int size, GroupOptions options, const Start& start) {
    options.chunk_bytes = options.chunk_bytes.value_or(2000);
    const auto expected = run_two_rounds(size, options, start, /*mixed=*/false);
    const auto got = run_two_rounds(size, options, start, /*mixed=*/true);
    ASSERT_EQ(got.size(), expected.size());
    for (std::size_t i = 0; i < got.size(); ++i)
      EXPECT_TRUE(got[i] == expected[i])
          << "number " << i << " differs from byte "
          << std::mismatch(got[i].begin(), got[i].end(), expected[i].begin(), expected[i].end())
                     .first -
                 got[i].begin();
  }

  /// In a mixed job, a rank's tensors stay on the host if `rank % host_rank_period` is 1.
  int host_rank_period = 3;
  bool use_carrier = false;
  DeviceCarrier::Payloads payloads;
};

using Reductions = MixedJob;

TEST_P(Reductions, AllReduce) {
  for (const int size : {2, 3}) {
    expect_same_as_host(size, {}, [](Group& group, const MakeTensor& make_tensor) {
      const std::vector<Part> parts{{make_tensor({50, 90}, DType::kFloat32), codec(), "a"},
                                    {make_tensor({7}, DType::kFloat16), "none"},
                                    {make_tensor({5}, DType::kFloat64), "none"},
                                    {make_tensor({300}, DType::kFloat32), "lossless"},
                                    {make_tensor({30, 40}, DType::kBFloat16), codec(), "b",
                                     make_tensor({30, 40}, DType::kBFloat16)}};
      return std::vector{group.all_reduce_async(parts, {.op = ReduceOp::kMean})};
    });
  }
}

TEST_P(Reductions, TwoLevelReduceScatterOfStridedTensors) {
  expect_same_as_host(4, {.ranks_per_host = 2}, [](Group& group, const MakeTensor& make_tensor) {
    const TensorView rows = make_tensor({40, 70}, DType::kBFloat16);
    const TensorView x = TensorView(rows.data(), rows.dtype(), {40, 60}, {70, 1}).at(rows.place());
    return std::vector{
        group.reduce_scatter_async({{x, codec(), "a", make_tensor({600}, x.dtype())}},
                                   {.op = ReduceOp::kMean, .local_codec = "int8"})};
  });
}

INSTANTIATE_ON_DEVICES(Reductions, "none", "fp16", "int4+ef:beta=0.8,bits=8", "eden2", "sign+ef",
                       "threshold2", "topk:block=256+ef", "blockwise8+ef", "lowrank:rank=2",
                       "lowrank:rank=2,factors=int4");

using DataMovement = MixedJob;

TEST_P(DataMovement, OverlappingOperations) {
  expect_same_as_host(3, {}, [](Group& group, const MakeTensor& make_tensor) {
    const auto tensor = [&](int rows) { return make_tensor({rows, 40}, DType::kFloat16); };
    const TensorView shared = tensor(30);
    return std::vector{group.broadcast_async({shared, codec(), "b"}, 2),
                       group.all_gather_async({{shared, codec(), "g", tensor(90)}}),
                       group.all_to_all_async({tensor(60), codec(), "a", tensor(60)}),
                       group.send_async({shared, codec(), "s"}, (group.rank() + 1) % 3),
                       group.recv_async(tensor(30), (group.rank() + 2) % 3),
                       group.all_reduce_async({{shared}}, {.op = ReduceOp::kMax})};
  });
}

INSTANTIATE_ON_DEVICES(DataMovement, "none", "int8+ef", "meanstd16", "lowrank:rank=2");

using WithCarrier = MixedJob;

TEST_P(WithCarrier, ChunksMayStayOnTheDevice) {
  use_carrier = true;
  expect_same_as_host(3, {.chunk_bytes = 6000}, [](Group& group, const MakeTensor& make_tensor) {
    const std::vector<Part> parts{{make_tensor({27001}, DType::kFloat32), codec(), "a"},
                                  {make_tensor({700}, DType::kFloat16), codec(), "b"}};
    return std::vector{
        group.all_reduce_async(parts),
        group.broadcast_async({make_tensor({17000}, DType::kFloat32), codec(), "c"})};
  });
  EXPECT_GE(payloads.size(), 16);
}

TEST_P(WithCarrier, NoChunkIsCopiedToTheHost) {
  if (!emulated()) GTEST_SKIP() << "only the emulator counts";
  Simulation job(2, {}, {}, [&](Endpoint& endpoint) {
    offload(endpoint, std::make_unique<DeviceCarrier>(payloads));
  });
  const emulator::Counters before = emulator::counters();
  job.run([&](Group& group) {
    return group.all_reduce_async(
        {{to_device(on_host(normal(9000, group.rank()), DType::kFloat32)), codec(), "a"}});
  });
  EXPECT_LE(emulator::counters().bytes_to_host - before.bytes_to_host, 64);
}

INSTANTIATE_ON_DEVICES(WithCarrier, "eden4", "int4:rounding=stochastic+ef");

using Chunks = MixedJob;

TEST_P(Chunks, MayUseADifferentReplyCodec) {
  expect_same_as_host(3, {}, [](Group& group, const MakeTensor& make_tensor) {
    return std::vector{group.all_reduce_async(
        {{make_tensor({1000}, DType::kFloat32), codec(), "a"}}, {.reply_codec = "sign:block=64"})};
  });
}

TEST_P(Chunks, MayHaveMoreSendersThanFitInOneLaunch) {
  host_rank_period = 1000;
  expect_same_as_host(80, {}, [](Group& group, const MakeTensor& make_tensor) {
    return std::vector{
        group.reduce_scatter_async({{make_tensor({1}, DType::kFloat32), codec(), "a",
                                     make_tensor({group.rank() == 0}, DType::kFloat32)}})};
  });
}

TEST_P(Chunks, ShareLaunchesAndOnlyEncodedBytesLeaveTheDevice) {
  if (!emulated()) GTEST_SKIP() << "only the emulator counts";
  Simulation job(2);
  std::vector<Part> parts[2];
  for (int number = 0; number < 40; ++number) {
    const TensorView x = on_host(normal(512, number), DType::kFloat32);
    parts[0].push_back({to_device(x), codec(), cat(number)});
    parts[1].push_back({x, codec(), cat(number)});
  }
  const emulator::Counters before = emulator::counters();
  job.run([&](Group& group) { return group.all_reduce_async(parts[group.rank()]); });
  EXPECT_LE(emulator::counters().launches - before.launches, 6);
  EXPECT_LT(emulator::counters().bytes_to_host - before.bytes_to_host, 40 * 512 * 4 / 12);
}

TEST_P(Chunks, OfALargeTensorShareLaunchesToo) {
  if (!emulated()) GTEST_SKIP() << "only the emulator counts";
  Simulation job(2, {.chunk_bytes = 100}, {.latency = 1ms});  // One block per chunk.
  const TensorView x = on_host(normal(64 * 256, 0), DType::kFloat32);
  const TensorView tensors[] = {to_device(x), x};
  const emulator::Counters before = emulator::counters();
  job.run([&](Group& group) {
    return group.all_reduce_async({{tensors[group.rank()], codec(), "a"}});
  });
  EXPECT_LE(emulator::counters().launches - before.launches, 2 * 64 / 16);
  EXPECT_EQ(bytes_of(tensors[0]), bytes_of(tensors[1]));
}

TEST_P(Chunks, KeepTheResidualOnOverflowOrFailure) {
  Simulation job(2, {.chunk_bytes = 100}, {.latency = 1ms});
  const auto start = [&](float last) {
    return job.start([&](Group& group) {
      Floats values = normal(3000, group.rank());
      if (group.rank() == 1) values.back() = last;
      return group.all_reduce_async({{to_device(on_host(values, DType::kFloat32)), codec(), "a"}});
    });
  };
  for (const Future& future : start(1)) job.ranks[0].wait(future);
  const Floats before = job.ranks[0].streams().residual("a");
  for (const Future& future : start(std::numeric_limits<float>::infinity()))
    job.ranks[0].wait(future);
  EXPECT_EQ(job.ranks[0].streams().residual("a"), before);

  job.network.freeze(1);
  const std::vector<Future> futures = start(1);
  job.loop->run_for(500us);
  job.network.kill(1);
  EXPECT_THROW(job.ranks[0].wait(futures[0]), PeerLostError);
  EXPECT_EQ(job.ranks[0].streams().residual("a"), before);
  job.ranks[1].abort("the test is over");
}

TEST_P(Chunks, MustNotGoToAnotherDevice) {
  Simulation job(1);
  const TensorView x = on_host(normal(9, 0), DType::kFloat32);
  EXPECT_CONTAINS(message_of<std::invalid_argument>([&] {
                    job.ranks[0].all_reduce({to_device(x), codec(), "a", x});
                  }),
                  "same device");
}

INSTANTIATE_ON_DEVICES(Chunks, "eden2+ef");

}  // namespace
}  // namespace thinwire::test
