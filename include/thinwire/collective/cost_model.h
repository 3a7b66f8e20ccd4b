#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "thinwire/codec/codec.h"

namespace thinwire {

/// One tensor of a training step's exchange.
struct Load {
  std::size_t count = 0;
  DType dtype = DType::kFloat32;
  Codec codec;
  /// The seconds of computing that follow once it is ready, and behind which it can travel.
  double lead = 0;
};

/// What an exchange adds to a step, in seconds.
struct Forecast {
  double total() const { return wait + work; }

  double wait = 0;  ///< Training stands still for so long.
  double work = 0;  ///< Coding and copying, which is taken to compete with training for the cores.
};

/// How long reductions take, from a few measurements. It makes the choices of "auto".
///
/// Coding overlaps the wire, so a tensor takes as long as the slower of the two, and tensors queue
/// in the order in which they become ready. Equal inputs give equal answers on every processor.
struct CostModel {
  /// The codecs that "auto" picks from, mildest first. None keeps a residual, so any may follow
  /// any.
  static const std::vector<Codec>& candidates();

  /// The bytes that each host sends.
  double bytes_sent(const Load& load) const;
  /// The expected squared error of the mean under one of the candidates, relative to the mean's
  /// own square, when the ranks' values are unrelated.
  double error(const Codec& candidate) const;
  /// The loads are in the order in which they leave.
  Forecast forecast(std::span<const Load> loads) const;
  /// Replaces each "auto" by a candidate within its budget. Of the choices that come within 2% of
  /// the shortest step, this is the mildest. `compute` is the seconds of a step with no exchange.
  std::vector<Load> choose(std::vector<Load> loads, double compute) const;

  int ranks = 2;
  int hosts = 2;
  bool scatters = false;        ///< A reduce-scatter, and not an all-reduce.
  double bytes_per_second = 0;  ///< Of a host's link, each way.
  double latency = 0;           ///< The seconds that a reduction of one value takes.
  double work_per_byte = 0;     ///< The processor seconds to send one byte and receive one.
  /// By codec name, the seconds to encode a value and decode it twice. Others count as free.
  std::map<std::string, double> coding;
};

}  // namespace thinwire
