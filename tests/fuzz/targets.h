#pragma once

// One fuzz target for each parser. A target may refuse its input. It must not crash, hang, leak,
// take much memory, or throw anything but the errors that its parser promises.

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "core/bytes.h"

namespace thinwire::fuzz {

using Bytes = std::span<const std::byte>;

/// The first bytes of an input make the target's choices, and the rest go to the parser.
class Input {
 public:
  explicit Input(Bytes bytes) : rest_(bytes) {}

  std::size_t choose(std::size_t options) {
    if (rest_.empty()) return 0;
    const auto choice = static_cast<std::size_t>(rest_.front());
    rest_ = rest_.subspan(1);
    return choice % options;
  }
  Bytes take(std::size_t most) {
    const Bytes taken = rest_.first(std::min(most, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return taken;
  }
  Bytes rest() const { return rest_; }

 private:
  Bytes rest_;
};

inline std::string seed(const std::vector<std::size_t>& choices, Bytes rest) {
  return std::string(choices.begin(), choices.end()) + std::string(text_of(rest));
}

struct Target {
  const char* name;
  /// Returns whether the input was accepted.
  bool (*run)(Input input);
  /// Sound inputs to start from.
  std::vector<std::string> (*seeds)();
};

extern const Target kTensor, kHivemind, kCodec;     // tensors.cpp
extern const Target kState, kCheckpoint, kRecords;  // stored.cpp
extern const Target kFrames, kGroup, kSwarm;        // wire.cpp

inline constexpr const Target* kTargets[] = {&kTensor,  &kHivemind, &kCodec, &kState, &kCheckpoint,
                                             &kRecords, &kFrames,   &kGroup, &kSwarm};

inline void insist(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "it does not hold that %s\n", what);
  std::abort();
}

/// Whether `action` ends without a `DecodeError`, or one of the `Others`.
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

/// Every codec, and those options that change a layout.
std::vector<std::string> codec_variety();

}  // namespace thinwire::fuzz
