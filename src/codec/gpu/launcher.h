#pragma once

#include <vector>

#include "codec/gpu/memory.h"
#include "codec/step.h"

namespace thinwire::gpu {

/// Whether the kernels can do a sum of this dtype through this codec. If not, the host has to.
bool has_kernels(DType dtype, const Codec& codec);

/// Runs `Step`s whose operands are all plain arrays on one device, many to a launch. They must be
/// independent of each other.
class Launcher {
 public:
  explicit Launcher(Place place) : place_(place) {}

  /// `trouble` is set where `run(step)` would return false. It and `checksum` are on the device.
  void add(const Step& step, std::uint32_t* trouble, std::uint64_t* checksum = nullptr);
  /// As `carry_over`.
  void add_carry_over(const Feedback& feedback, std::size_t first, std::size_t count);
  /// Queues all that has been added.
  void launch();

 private:
  struct Batch {
    Steps steps{};
    int jobs = 0;
    int operands = 0;
    unsigned families = 0;
  };

  void add_job(const Step& step, std::uint32_t* trouble, std::uint64_t* checksum);

  Place place_;
  std::vector<Batch> batches_;
  std::vector<Memory> partial_sums_;
};

/// Queues the sum of `tile_math::checksum`.
void add_checksum(std::span<const std::byte> bytes, std::uint64_t* sum, Place place);

}  // namespace thinwire::gpu
