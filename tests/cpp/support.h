#pragma once

// Helpers shared by the C++ tests and the fuzz targets.

#include <gtest/gtest.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "thinwire/thinwire.h"

namespace thinwire::test {

using Floats = std::vector<float>;

/// Returns `count` normally distributed values with mean zero.
inline Floats normal(std::size_t count, unsigned seed, float deviation = 1) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> distribution;
  Floats values(count);
  for (float& value : values) value = distribution(engine) * deviation;
  return values;
}

/// Compares bit patterns. Unlike with ==, a NaN equals itself, and -0 differs from +0.
inline bool same_bits(std::span<const float> a, std::span<const float> b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size_bytes()) == 0);
}

template <class Exact>
double relative_squared_error(const Floats& got, const Exact& exact) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const double value = exact[i];
    error += (got[i] - value) * (got[i] - value);
    norm += value * value;
  }
  return error / norm;
}

/// Returns the message of the `Expected` that `action` throws. Any other outcome fails the test.
template <class Expected, class Action>
std::string message_of(Action action) {
  try {
    action();
  } catch (const Expected& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return "";
}

#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

inline std::string read_file(const std::string& path) {
  std::ifstream stream(path, std::ios::binary);
  return {std::istreambuf_iterator(stream), {}};
}

/// A random path in the temporary folder. The destructor removes the file.
struct ScratchFile {
  ScratchFile() = default;
  ScratchFile(const ScratchFile&) = delete;
  ~ScratchFile() { std::remove(path.c_str()); }

  const std::string path = std::filesystem::temp_directory_path() /
                           ("thinwire-test-" + std::to_string(std::random_device()()));
};

/// A group whose ranks all run in simulated time.
struct Simulation {
  explicit Simulation(int size, const GroupOptions& options = {}, const LinkModel& links = {},
                      const std::function<void(Endpoint&)>& customize_endpoint = {})
      : network(loop, size, links) {
    for (int rank = 0; rank < size; ++rank) {
      Endpoint endpoint = network.endpoint(rank);
      if (customize_endpoint) customize_endpoint(endpoint);
      ranks.emplace_back(std::move(endpoint), options);
    }
  }

  /// Calls `start(group)` for each rank, and returns the futures.
  template <class Start>
  std::vector<Future> start(Start start) {
    std::vector<Future> futures;
    futures.reserve(ranks.size());
    for (Group& group : ranks) futures.push_back(start(group));
    return futures;
  }

  /// Calls `start_one(group)` for each rank, and waits for all the futures.
  template <class Start>
  void run(Start start_one) {
    for (const Future& future : start(start_one)) ranks[0].wait(future);
  }

  /// Returns `count` random values for each rank. The values differ between ranks.
  std::vector<Floats> data(std::size_t count, unsigned seed = 0) const {
    std::vector<Floats> values;
    values.reserve(ranks.size());
    for (const Group& group : ranks) values.push_back(normal(count, 100 * seed + group.rank()));
    return values;
  }

  std::shared_ptr<SimulatedLoop> loop = std::make_shared<SimulatedLoop>();
  MemoryNetwork network;
  std::vector<Group> ranks;
};

}  // namespace thinwire::test
