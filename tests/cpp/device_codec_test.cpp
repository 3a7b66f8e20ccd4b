// Tests that the CUDA kernels give the same bytes and values as the scalar reference.

#include <numeric>

#include "codec/formats/eden.h"
#include "device.h"

namespace thinwire::test {
namespace {

using Limits = std::numeric_limits<float>;
constexpr std::uint64_t kSeed = 5;

// Returns more than a tile of values, with each kind of block that has its own code path, and a
// partial block at the end.
Floats edge_case_values() {
  Floats values = normal(2 * 4096 + 1003, 0);
  const auto block = [&](int number) { return std::span(values).subspan(256 * number, 256); };
  for (float& x : block(1)) x = 0;
  for (float& x : block(2)) x *= 1e30F;
  for (float& x : block(3)) x *= 1e-30F;
  for (float& x : block(4)) x *= 1e-42F;
  for (float& x : block(5)) x = std::round(x);
  for (float& x : block(6)) x = -0.0F;
  for (float& x : block(7)) x = 7;
  for (float& x : block(8)) x = x < 0 ? Limits::lowest() : Limits::max();
  // Block 9 holds the random signs that "eden" draws from `kSeed`, so that its rotation saturates.
  const eden::Signs signs = eden::signs_of(random_word(kSeed, 0), 9);
  for (std::size_t i = 0; i < 256; ++i) block(9)[i] = static_cast<float>(eden::sign_at(signs, i));
  block(17)[5] = Limits::quiet_NaN();
  block(22)[255] = -Limits::infinity();
  return values;
}

class Kernels : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    set_instruction_set(instruction_sets().back());
  }
  void TearDown() override {
    set_instruction_set(instruction_sets().front());
    DeviceTest::TearDown();
  }

  void check_round_trip(const TensorView& x, DType out_dtype, std::size_t offset) {
    SCOPED_TRACE(describe(x.dtype(), x.shape()));
    const Bytes expected = encode(x, codec(), kSeed);
    ASSERT_EQ(encode(to_device(x, offset), codec(), kSeed), expected);
    const TensorView out = on_host(Floats(x.count()), out_dtype, x.shape());
    const TensorView device_out = to_device(out, offset);
    decode(expected, out);
    decode(expected, device_out);
    ASSERT_EQ(bytes_of(device_out), bytes_of(out));
  }
};

TEST_P(Kernels, MatchTheScalarReference) {
  check_round_trip(on_host(edge_case_values(), DType::kFloat32), DType::kFloat32, 0);
  check_round_trip(on_host(normal(4100, 1), DType::kBFloat16), DType::kBFloat16, 0);
  check_round_trip(on_host(normal(777, 2, 3e4), DType::kFloat16), DType::kFloat32, 4);
  for (const int count : {0, 1, 9})
    check_round_trip(on_host(normal(count, 3), DType::kFloat32), DType::kFloat32, 4);
}

INSTANTIATE_ON_DEVICES(Kernels, "none", "fp16", "bf16", "int8", "int4",
                       "int8:block=8,mode=asymmetric", "int4:block=8,grid=full",
                       "int4:block=4096,mode=asymmetric,grid=full,rounding=stochastic",
                       "int8:block=512,rounding=stochastic", "eden1", "eden2", "eden3", "eden4",
                       "sign", "sign:block=32,scale=mean", "sign:block=4096", "threshold1",
                       "threshold2:threshold=1", "topk", "topk:fraction=1,block=64,bits=16",
                       "topk:fraction=0.3,block=512,bits=2", "topk:bits=8",
                       // These have no kernel, and are encoded on the host.
                       "int8:block=8192", "meanstd16", "uniform8", "quantile8", "blockwise8",
                       "lossless");

using Feedback = DeviceTest;

TEST_P(Feedback, StateMatchesTheHostsAndLoadsOnTheDevice) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
    Encoder host(codec(), 3);
    Encoder device(codec(), 3);
    for (unsigned call = 0; call < 5; ++call) {
      SCOPED_TRACE(cat(dtype_name(dtype), ", call ", call));
      Floats values = normal(61 * 83, call, call == 4 ? 0 : 1);
      if (call == 2) values[4500] = Limits::infinity();
      if (call == 3) device.load_state_dict(host.state_dict());
      const TensorView x = on_host(values, dtype, {61, 83});
      const float scale = call == 1 ? 3 : 1;
      const Bytes data = host.encode(x, scale);
      ASSERT_EQ(device.encode(to_device(x), scale), data);
      ASSERT_EQ(device.state_dict().streams, host.state_dict().streams);
      const TensorView out = to_device(x);
      decode(data, out);
      decode(data, x);
      ASSERT_EQ(bytes_of(out), bytes_of(x));
    }
  }
}

INSTANTIATE_ON_DEVICES(Feedback, "fp16+ef", "int4+ef", "int4+ef:beta=0.8,reset=2,bits=8",
                       "int4+ef:beta=0.5,bits=16", "eden2+ef", "sign+ef", "threshold2", "topk+ef",
                       "uniform8+ef", "lowrank:rank=3", "lowrank:rank=34,factors=int8",
                       "lowrank:rank=9,feedback=off");

using Tensors = DeviceTest;

TEST_P(Tensors, MayBeStridedOrOfAnyDType) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat64}) {
    const TensorView original = on_host(normal(40 * 50, 0), dtype);
    const auto transposed = [&](const TensorView& x) {
      return TensorView(x.data(), dtype, {50, 40}, {1, 50}).at(x.place());
    };
    const TensorView copy = to_device(original);
    const Bytes data = encode(transposed(original), codec(), 1);
    EXPECT_EQ(encode(transposed(copy), codec(), 1), data);
    decode(data, transposed(original));
    decode(data, transposed(copy));
    EXPECT_EQ(bytes_of(copy), bytes_of(original));
  }
}

TEST_P(Tensors, MayBeEncodedToAndDecodedFromDeviceMemory) {
  const TensorView x = on_host(normal(90 * 100, 0), DType::kFloat32, {90, 100});
  const Bytes expected = encode(x, codec(), 1);
  Bytes zeros(encoded_size(x.dtype(), x.shape(), codec()));
  for (const std::size_t offset : {0, 3}) {
    const TensorView buffer = to_device({zeros.data(), DType::kUInt8, {std::ssize(zeros)}}, offset);
    const TensorView out = to_device(x);
    const auto data = encode(out, codec(), {buffer.data(), zeros.size()}, 1);
    Bytes copy(data.size());
    gpu::download(copy, data.data(), place);
    EXPECT_EQ(copy, expected);

    const std::byte corrupted = ~copy.back();
    gpu::runtime().copy(&data.back(), &corrupted, 1, place);
    EXPECT_THROW(decode(data, out), DecodeError);
    EXPECT_THROW(decode(data.first(data.size() - 1), out), DecodeError);
    EXPECT_THROW(decode(data.first(9), out), DecodeError);
    EXPECT_EQ(bytes_of(out), bytes_of(x));

    gpu::runtime().copy(&data.back(), &copy.back(), 1, place);
    const TensorView host_out = on_host(Floats(x.count()), x.dtype(), x.shape());
    decode(data, out);
    decode(expected, host_out);
    EXPECT_EQ(bytes_of(out), bytes_of(host_out));
  }
}

INSTANTIATE_ON_DEVICES(Tensors, "none", "int4", "lowrank:rank=2", "lossless");

using Exact = DeviceTest;

TEST_P(Exact, KeepsEveryBitOf16BitValues) {
  std::vector<std::uint16_t> words(65536);
  std::iota(words.begin(), words.end(), 0);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kInt16}) {
    const TensorView x(words.data(), dtype, {65536});
    EXPECT_EQ(encode(to_device(x), codec()), encode(x, codec()));
  }
}

INSTANTIATE_ON_DEVICES(Exact, "none");

}  // namespace
}  // namespace thinwire::test
