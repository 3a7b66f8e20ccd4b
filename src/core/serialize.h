#pragma once

// Messages as bytes. A struct lists its members once, in `fields`, for both directions. A struct of
// integers without padding needs no list. Texts, vectors and maps follow their 32-bit length.

#include <cmath>
#include <map>
#include <optional>
#include <tuple>

#include "core/bytes.h"

namespace thinwire {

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
    put(writer, fields(const_cast<T&>(value)));  // The fields are only read.
  } else if constexpr (kIs<T, std::tuple> || kIs<T, std::pair>) {
    std::apply([&](const auto&... each) { (put(writer, each), ...); }, value);
  } else if constexpr (std::is_convertible_v<const T&, std::string_view>) {
    writer.put_text(value);
  } else if constexpr (kIs<T, std::optional>) {
    writer.put(value.has_value());
    if (value) put(writer, *value);
  } else if constexpr (kIs<T, std::vector> || kIs<T, std::map>) {
    writer.put<std::uint32_t>(value.size());
    for (const auto& each : value) put(writer, each);
  } else {
    static_assert(std::is_floating_point_v<T> || std::has_unique_object_representations_v<T>,
                  "list the struct's members in `fields`");
    writer.put(value);
  }
}

/// The values, one after another.
std::vector<std::byte> serialize(const auto&... values) {
  ByteWriter writer;
  (put(writer, values), ...);
  return writer.take();
}

/// Throws `DecodeError` if the bytes run out. With `kBounded`, it also does so unless every number
/// is finite, every duration is safe to add to the time, and every list has at most 65,536 entries.
template <class T, bool kBounded = false>
T get(ByteReader& reader) {
  constexpr std::uint32_t kLongestList = 1 << 16;
  [[maybe_unused]] const auto fill = [&]<class... Each>(Each&... each) {
    ((each = get<Each, kBounded>(reader)), ...);
  };
  T value{};
  if constexpr (requires { fields(value); }) {
    std::apply(fill, fields(value));
  } else if constexpr (kIs<T, std::tuple>) {
    std::apply(fill, value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = reader.get_text();
  } else if constexpr (std::is_same_v<T, bool>) {
    value = reader.get<std::uint8_t>() != 0;
  } else if constexpr (kIs<T, std::optional>) {
    if (get<bool>(reader)) fill(value.emplace());
  } else if constexpr (kIs<T, std::vector> || kIs<T, std::map>) {
    auto left = reader.get<std::uint32_t>();
    if (kBounded && left > kLongestList) reader.fail("a list is too long");
    for (; left > 0; --left) {
      if constexpr (kIs<T, std::map>) {
        fill(value[get<typename T::key_type, kBounded>(reader)]);
      } else {
        value.push_back(get<typename T::value_type, kBounded>(reader));
      }
    }
  } else {
    value = reader.get<T>();
    if constexpr (kBounded && std::is_floating_point_v<T>) {
      if (!std::isfinite(value)) reader.fail("a number is not finite");
    } else if constexpr (kBounded && std::is_same_v<T, Duration>) {
      if (value < Duration() || value > std::chrono::years(20)) reader.fail("a time is absurd");
    }
  }
  return value;
}

}  // namespace thinwire
