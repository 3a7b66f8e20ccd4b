#pragma once

// A helper for maps.

#include <vector>

namespace thinwire {

/// Returns a copy of the keys, in the map's order.
template <class Map>
std::vector<typename Map::key_type> keys_of(const Map& map) {
  std::vector<typename Map::key_type> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

}  // namespace thinwire
