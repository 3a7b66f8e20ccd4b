#include "thinwire/core/dtype.h"

#include <array>

namespace thinwire {
namespace {

struct Traits {
  std::string_view name;
  std::size_t size;
};

constexpr std::array<Traits, kDTypeCount> kTraits{{
    {"float32", 4},
    {"float16", 2},
    {"bfloat16", 2},
    {"float64", 8},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"bool", 1},
}};

}  // namespace

std::size_t item_size(DType dtype) { return kTraits.at(static_cast<std::size_t>(dtype)).size; }

std::string_view dtype_name(DType dtype) {
  return kTraits.at(static_cast<std::size_t>(dtype)).name;
}

}  // namespace thinwire
