#pragma once

// The six fields of hivemind's `Tensor`, in protobuf's wire format.

#include <span>
#include <string_view>
#include <vector>

#include "thinwire/core/tensor.h"

namespace thinwire::hivemind {

struct Message {
  /// The result refers to `data`. Throws `DecodeError`.
  static Message parse(std::span<const std::byte> data);

  /// What goes before a buffer of that size, and what goes after any buffer.
  static std::vector<std::byte> prefix(std::size_t buffer_size);
  std::vector<std::byte> suffix() const;
  std::vector<std::byte> serialize() const;

  std::span<const std::byte> buffer;
  Shape shape;
  bool requires_grad = false;
  std::string_view dtype;
  std::uint64_t compression = 0;
  std::uint64_t chunks = 0;
};

[[noreturn]] void reject(std::string_view why);

}  // namespace thinwire::hivemind
