#pragma once

// Turns `Step`s into launches of the step kernel.

#include <vector>

#include "codec/gpu/memory.h"
#include "codec/step.h"

namespace thinwire::gpu {

/// Whether the CUDA kernels can run a sum of this dtype with this codec. If not, the host runs it.
bool has_kernels(DType dtype, const Codec& codec);

/// Runs `Step`s on one CUDA stream, many per kernel launch. The steps must be independent of each
/// other, and their operands must be contiguous and on the stream's device.
class Launcher {
 public:
  explicit Launcher(Place place) : place_(place) {}

  /// Adds a step. The kernel sets `non_finite` where `run(step)` would return false, and adds the
  /// checksum of the encoded bytes to `checksum`. Each pointer is null or accessible from the
  /// device.
  void add(const Step& step, std::uint32_t* non_finite, std::uint64_t* checksum = nullptr);
  /// Adds a step that does the work of `carry_over`: it copies the old residual to the new one.
  void add_carry_over(const Feedback& feedback, std::size_t first, std::size_t count);
  /// Enqueues all added steps on the stream.
  void launch();

 private:
  /// The arguments of one launch, while they are being filled.
  struct Batch {
    StepBatch steps{};
    int jobs = 0;
    int operands = 0;
    unsigned families = 0;  ///< A bit for each `Family` in use.
  };

  void add_job(const Step& step, std::uint32_t* non_finite, std::uint64_t* checksum);

  Place place_;
  std::vector<Batch> batches_;
  std::vector<Memory> partial_sums_;  ///< For steps with more inputs than one launch takes.
};

/// Enqueues a kernel that adds the `tile_math::checksum` of `bytes` to `sum`.
void add_checksum(std::span<const std::byte> bytes, std::uint64_t* sum, Place place);

}  // namespace thinwire::gpu
