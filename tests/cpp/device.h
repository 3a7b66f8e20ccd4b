#pragma once

// The fixture for tests of the CUDA kernels. Each test runs on the emulator, and again on a GPU if
// there is one.

#include <deque>

#include "codec/formats/formats.h"
#include "codec/gpu/memory.h"
#include "core/text.h"
#include "emulator.h"
#include "support.h"

namespace thinwire::test {

using Bytes = std::vector<std::byte>;

/// The parameters are the runtime ("emulated" or "gpu") and a codec. A process has only one
/// runtime, so run each test in its own process, as CTest does, or filter the tests by runtime.
class DeviceTest : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  static bool emulated() { return std::get<0>(GetParam()) == "emulated"; }
  static Codec codec() { return std::get<1>(GetParam()); }

  void SetUp() override {
    static bool first_was_emulated = emulated();
    if (first_was_emulated != emulated()) GTEST_SKIP() << "this process has the other runtime";
    if (emulated()) emulator::install();
    try {
      place = gpu::runtime().create_stream(0);
    } catch (const std::exception& error) {
      if (std::getenv("THINWIRE_REQUIRE_GPU") != nullptr) FAIL() << error.what();
      GTEST_SKIP() << "there is no GPU to use: " << error.what();
    }
  }

  /// Enqueues a copy of a contiguous tensor to the device, `offset` bytes into a buffer that lives
  /// until the test ends.
  TensorView to_device(const TensorView& x, std::size_t offset = 0) {
    std::byte* const memory =
        device_buffers_.emplace_back(gpu::allocate(offset + x.size_bytes(), place)).get() + offset;
    gpu::runtime().copy(memory, x.data(), x.size_bytes(), place);
    return TensorView(memory, x.dtype(), x.shape()).at(place);
  }

  Bytes bytes_of(const TensorView& x) const {
    Bytes bytes(x.size_bytes());
    x.place().on_host() ? x.read(0, x.count(), bytes.data())
                        : gpu::download(bytes, x.data(), place);
    return bytes;
  }

  /// Returns a host tensor of the values, rounded to `dtype`, that lives until the test ends.
  TensorView on_host(Floats values, DType dtype, Shape shape = {}) {
    if (shape.empty()) shape = {std::ssize(values)};
    Bytes& bytes = host_buffers_.emplace_back(values.size() * item_size(dtype));
    storage_format(dtype).encode(values, {}, bytes.data());
    return {bytes.data(), dtype, shape};
  }

  void TearDown() override {
    device_buffers_.clear();
    if (!place.on_host()) gpu::runtime().synchronize(place);
  }

  Place place;

 private:
  std::vector<gpu::Memory> device_buffers_;
  std::deque<Bytes> host_buffers_;
};

inline std::string device_test_name(const testing::TestParamInfo<DeviceTest::ParamType>& info) {
  std::string name = std::get<0>(info.param) + "_" + std::get<1>(info.param);
  std::replace_if(
      name.begin(), name.end(), [](char letter) { return std::isalnum(letter) == 0; }, '_');
  return name;
}

#define INSTANTIATE_ON_DEVICES(Suite, ...)                                                \
  INSTANTIATE_TEST_SUITE_P(                                                               \
      Device, Suite,                                                                      \
      testing::Combine(testing::Values("emulated", "gpu"), testing::Values(__VA_ARGS__)), \
      device_test_name)

}  // namespace thinwire::test
