#pragma once

// A model of how long a training step's reductions take, which picks the codecs for "auto".

#include <limits>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "thinwire/codec/codec.h"

namespace thinwire {

/// One tensor that a training step reduces.
struct Load {
  std::size_t count = 0;  ///< The number of values.
  DType dtype = DType::kFloat32;
  Codec codec;
  /// The seconds of computation that remain once the tensor is ready, which its transfer can
  /// overlap.
  double lead = 0;
  /// How much a codec's error harms this tensor, relative to a tensor whose values are all of one
  /// scale.
  double sensitivity = 1;
  /// By codec name, the fraction of the values that is sent, if the codec goes with a sample of the
  /// rows. Sampling counts as the codec's error on all the values.
  std::map<std::string, double> sampled;
};

/// The time that communication adds to a training step, in seconds.
struct Forecast {
  double total() const { return wait + work; }

  double wait = 0;  ///< The time for which training is blocked.
  /// The time for encoding, decoding and copying, which is assumed to compete with training for the
  /// cores.
  double work = 0;
};

/// Predicts how long reductions take, from a few measurements, and picks the codecs for "auto".
///
/// Encoding and decoding overlap with transmission, so a tensor takes as long as the slower of the
/// two. Tensors queue in the order in which they become ready. Equal inputs give equal results on
/// every processor.
struct CostModel {
  /// Returns the codecs that "auto" picks from, least lossy first. None of them keeps a residual,
  /// so a tensor can switch between them at any step.
  static const std::vector<Codec>& candidates();

  /// Returns the bytes that each host sends to reduce `load`. With one host, returns the bytes that
  /// each rank sends.
  double bytes_sent(const Load& load) const;
  /// Returns the expected squared error of the mean under `candidate`, relative to the mean's own
  /// square, if the ranks' values are independent.
  /// @throws std::invalid_argument if the codec is not among `candidates()`.
  double error(const Codec& candidate) const;
  /// Returns the time that reducing the loads adds to a step.
  /// @param loads The step's tensors, in the order in which they are sent.
  /// @throws std::invalid_argument if a load's codec is still "auto", or if `ranks`, `hosts` or
  ///   `bytes_per_second` is not positive.
  Forecast forecast(std::span<const Load> loads) const;
  /// Replaces each "auto" by a candidate within its error budget. Picks the least lossy plan that
  /// comes within 2% of the shortest step.
  /// @param loads The step's tensors, in the order in which they are sent.
  /// @param compute The seconds that a step takes without communication.
  /// @param mean_error A budget that the loads with an adaptive "auto" share. It bounds the mean,
  ///   over all their values, of the codec's error times the load's sensitivity. No one load's
  ///   product may exceed 1.5 times the budget.
  /// @return The loads, with their codecs chosen.
  /// @throws std::invalid_argument if `ranks`, `hosts` or `bytes_per_second` is not positive.
  std::vector<Load> choose(std::vector<Load> loads, double compute,
                           double mean_error = std::numeric_limits<double>::infinity()) const;

  int ranks = 2;  ///< The group size.
  int hosts = 2;  ///< How many hosts the ranks are on.
  /// Whether the reductions are reduce-scatters rather than all-reduces.
  bool scatters = false;
  double bytes_per_second = 0;  ///< The bandwidth of a host's link, in each direction.
  double latency = 0;           ///< The seconds that a reduction of one value takes.
  double work_per_byte = 0;     ///< The processor seconds to send one byte and receive one.
  /// By codec name, the seconds to encode one value and decode it twice. Codecs that are not listed
  /// count as free.
  std::map<std::string, double> coding;
};

}  // namespace thinwire
