#pragma once

// Serializes messages to bytes and back. A struct lists its members once, as a tuple of references
// that its `fields` function returns, and that list serves both directions. A struct of integers
// without padding needs no list. Strings, vectors and maps are preceded by a 32-bit length.

#include <cmath>
#include <map>
#include <optional>
#include <tuple>

#include "core/bytes.h"

namespace thinwire {

/// Calls a struct's `fields` method. A struct without that method can overload this function
/// instead.
template <class T>
auto fields(T& message) -> decltype(message.fields()) {
  return message.fields();
}

/// Whether `T` is an instance of `Template`, as `std::vector<int>` is of `std::vector`.
template <class T, template <class...> class Template>
inline constexpr bool kIsInstanceOf = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool kIsInstanceOf<Template<Arguments...>, Template> = true;

/// Appends the serialized `value`.
template <class T>
void put(ByteWriter& writer, const T& value) {
  if constexpr (requires(T & message) { fields(message); }) {
    put(writer, fields(const_cast<T&>(value)));  // The fields are only read.
  } else if constexpr (kIsInstanceOf<T, std::tuple> || kIsInstanceOf<T, std::pair>) {
    std::apply([&](const auto&... item) { (put(writer, item), ...); }, value);
  } else if constexpr (std::is_convertible_v<const T&, std::string_view>) {
    writer.put_text(value);
  } else if constexpr (kIsInstanceOf<T, std::optional>) {
    writer.put(value.has_value());
    if (value) put(writer, *value);
  } else if constexpr (kIsInstanceOf<T, std::vector> || kIsInstanceOf<T, std::map>) {
    writer.put<std::uint32_t>(value.size());
    for (const auto& item : value) put(writer, item);
  } else {
    static_assert(std::is_floating_point_v<T> || std::has_unique_object_representations_v<T>,
                  "list the struct's members in `fields`");
    writer.put(value);
  }
}

/// Returns the serialized values, one after another.
std::vector<std::byte> serialize(const auto&... values) {
  ByteWriter writer;
  (put(writer, values), ...);
  return writer.take();
}

/// Reads a `T` that `put` wrote. Throws `DecodeError` if the bytes run out. With `kBounded`, also
/// throws unless every number is finite, every duration is from 0 to 20 years (and so safe to add
/// to the current time), and every list has at most 65,536 entries.
template <class T, bool kBounded = false>
T get(ByteReader& reader) {
  constexpr std::uint32_t kMaxListLength = 1 << 16;
  [[maybe_unused]] const auto read_into = [&]<class... Items>(Items&... item) {
    ((item = get<Items, kBounded>(reader)), ...);
  };
  T value{};
  if constexpr (requires { fields(value); }) {
    std::apply(read_into, fields(value));
  } else if constexpr (kIsInstanceOf<T, std::tuple>) {
    std::apply(read_into, value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = reader.get_text();
  } else if constexpr (std::is_same_v<T, bool>) {
    value = reader.get<std::uint8_t>() != 0;
  } else if constexpr (kIsInstanceOf<T, std::optional>) {
    if (get<bool>(reader)) read_into(value.emplace());
  } else if constexpr (kIsInstanceOf<T, std::vector> || kIsInstanceOf<T, std::map>) {
    auto remaining = reader.get<std::uint32_t>();
    if (kBounded && remaining > kMaxListLength) reader.fail("a list is too long");
    for (; remaining > 0; --remaining) {
      if constexpr (kIsInstanceOf<T, std::map>) {
        read_into(value[get<typename T::key_type, kBounded>(reader)]);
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
