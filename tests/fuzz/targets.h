#pragma once

// One fuzz target for each parser. A target may reject its input. It must not crash, hang, leak,
// use much memory, or throw anything but the errors that its parser documents.

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "core/bytes.h"

namespace thinwire::fuzz {

using Bytes = std::span<const std::byte>;

/// A fuzzer input. Its first bytes select the target's options, and the rest go to the parser.
class Input {
 public:
  explicit Input(Bytes bytes) : rest_(bytes) {}

  /// Consumes one byte, and returns a number below `options`.
  std::size_t choose(std::size_t options) {
    if (rest_.empty()) return 0;
    const auto choice = static_cast<std::size_t>(rest_.front());
    rest_ = rest_.subspan(1);
    return choice % options;
  }
  Bytes take(std::size_t max_bytes) {
    const Bytes taken = rest_.first(std::min(max_bytes, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return taken;
  }
  Bytes rest() const { return rest_; }

 private:
  Bytes rest_;
};

/// Builds an input from the results that `Input::choose` should give, and the parser's bytes.
inline std::string seed(const std::vector<std::size_t>& choices, Bytes rest) {
  return std::string(choices.begin(), choices.end()) + std::string(text_of(rest));
}

/// A named fuzz target.
struct Target {
  const char* name;
  /// Returns whether the input was accepted.
  bool (*run)(Input input);
  /// Returns valid inputs for the fuzzer to start from.
  std::vector<std::string> (*seeds)();
};

extern const Target kTensor, kHivemind, kCodec, kSparse;  // tensors.cpp
extern const Target kState, kCheckpoint, kRecords;        // stored.cpp
extern const Target kFrames, kGroup, kSwarm;              // wire.cpp

inline constexpr const Target* kTargets[] = {&kTensor,     &kHivemind, &kCodec,  &kSparse, &kState,
                                             &kCheckpoint, &kRecords,  &kFrames, &kGroup,  &kSwarm};

/// Aborts, which the fuzzer reports as a finding, unless the invariant holds.
inline void check_invariant(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "it does not hold that %s\n", what);
  std::abort();
}

/// Runs `action`. Returns false if it throws `DecodeError` or one of `Others`, and lets any other
/// exception through.
template <class... Others, class Action>
bool accepted(Action action) {
  try {
    action();
    return true;
  } catch (const DecodeError&) {
    return false;
  } catch (const std::exception& error) {
    if ((... || (dynamic_cast<const Others*>(&error) != nullptr))) return false;
    throw;
  }
}

/// Every codec's name, and codec strings with the options that change the encoded layout.
std::vector<std::string> sample_codecs();

}  // namespace thinwire::fuzz
