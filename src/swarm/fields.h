#pragma once

// Messages as bytes. A struct lists its members once, in `fields`, for both directions.

#include <array>
#include <cmath>
#include <map>
#include <optional>
#include <tuple>

#include "core/bytes.h"
#include "thinwire/swarm/peer.h"

namespace thinwire::p2p {

inline auto fields(Version& it) { return std::tie(it.work, it.step, it.lineage); }
inline auto fields(Progress& it) {
  return std::tie(it.version, it.samples, it.samples_per_second, it.waiting, it.downloading,
                  it.finishing);
}
inline auto fields(SwarmStats& it) { return std::tie(it.rounds, it.bytes_sent, it.bytes_received); }
template <class T>
auto fields(T& it) -> decltype(it.fields()) {
  return it.fields();
}

template <class T, template <class...> class Template>
inline constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

template <class T>
void put(ByteWriter& writer, const T& value) {
  if constexpr (requires(T & it) { fields(it); }) {
    std::apply([&](const auto&... each) { (put(writer, each), ...); },
               fields(const_cast<T&>(value)));  // They are only read.
  } else if constexpr (std::is_same_v<T, std::string>) {
    writer.put_text(value);
  } else if constexpr (kIs<T, std::optional>) {
    writer.put(value.has_value());
    if (value) put(writer, *value);
  } else if constexpr (kIs<T, std::pair>) {
    put(writer, value.first);
    put(writer, value.second);
  } else if constexpr (kIs<T, std::vector> || kIs<T, std::map>) {
    writer.put<std::uint32_t>(value.size());
    for (const auto& each : value) put(writer, each);
  } else {
    writer.put(value);
  }
}

/// Every number that comes through is finite, and every duration is safe to add to the time.
template <class T>
T get(ByteReader& reader) {
  constexpr std::uint32_t kLongestList = 1 << 16;
  T value{};
  if constexpr (requires { fields(value); }) {
    std::apply([&]<class... Each>(Each&... each) { ((each = get<Each>(reader)), ...); },
               fields(value));
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = reader.get_text();
  } else if constexpr (std::is_same_v<T, bool>) {
    value = reader.get<std::uint8_t>() != 0;
  } else if constexpr (kIs<T, std::optional>) {
    if (get<bool>(reader)) value = get<typename T::value_type>(reader);
  } else if constexpr (kIs<T, std::vector> || kIs<T, std::map>) {
    auto left = reader.get<std::uint32_t>();
    if (left > kLongestList) reader.fail("a list is too long");
    for (; left > 0; --left) {
      if constexpr (kIs<T, std::map>) {
        auto key = get<typename T::key_type>(reader);
        value[std::move(key)] = get<typename T::mapped_type>(reader);
      } else {
        value.push_back(get<typename T::value_type>(reader));
      }
    }
  } else {
    value = reader.get<T>();
    if constexpr (std::is_floating_point_v<T>) {
      if (!std::isfinite(value)) reader.fail("a number is not finite");
    } else if constexpr (std::is_same_v<T, Duration>) {
      if (value < Duration() || value > std::chrono::years(20)) reader.fail("a time is absurd");
    }
  }
  return value;
}

template <class T>
std::string pack(const T& value) {
  ByteWriter writer;
  put(writer, value);
  return std::string(text_of(writer.bytes()));
}

template <class T>
T unpack(std::string_view bytes) {
  ByteReader reader(bytes_of(bytes), "message");
  T value = get<T>(reader);
  if (!reader.rest().empty()) reader.fail("it is too long");
  return value;
}

}  // namespace thinwire::p2p
