#pragma once

#include <optional>
#include <string>

namespace thinwire {

/// 64 hexadecimal digits from OpenSSL's generator.
std::string make_secret();

/// `given`, or else THINWIRE_SECRET if that is set, without the blanks around it. Anyone who can
/// reach a port can test guesses offline, so a weak one is a `std::invalid_argument`.
std::optional<std::string> find_secret(std::optional<std::string> given = {});

}  // namespace thinwire
