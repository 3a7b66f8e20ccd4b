#pragma once

// Counter-based random numbers and a string hash. They give the same values on every machine.

#include <cstdint>
#include <string_view>

namespace thinwire {

/// Returns word number `counter` of the SplitMix64 sequence (Steele, Lea and Flood, 2014) that
/// starts at `seed`. Each word is computed independently, so threads and chunks need no shared
/// state.
constexpr std::uint64_t random_word(std::uint64_t seed, std::uint64_t counter) {
  std::uint64_t word = seed + (counter + 1) * 0x9e3779b97f4a7c15;
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
  return word ^ (word >> 31);
}

/// The multipliers of `scramble`. They are not an array, because a CUDA kernel could not read one.
inline constexpr std::uint32_t kFirstScramble = 0x85ebca6b;
inline constexpr std::uint32_t kSecondScramble = 0xc2b2ae35;
/// The first two rounds of MurmurHash3's 32-bit finaliser, which mix the top 16 bits well. Used
/// where every value needs a random number, as SplitMix64's 64-bit products would not vectorise.
constexpr std::uint32_t scramble(std::uint32_t word) {
  word = (word ^ (word >> 16)) * kFirstScramble;
  return (word ^ (word >> 13)) * kSecondScramble;
}

/// The 64-bit FNV-1a hash.
constexpr std::uint64_t hash(std::string_view text) {
  std::uint64_t state = 0xcbf29ce484222325;
  for (const char letter : text) {
    state = (state ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
  }
  return state;
}

}  // namespace thinwire
