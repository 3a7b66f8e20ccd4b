#pragma once

// The shared secret that authenticates and encrypts the connections of a job or a swarm.

#include <optional>
#include <string>

namespace thinwire {

/// Returns a new secret: 64 hexadecimal digits from OpenSSL's random generator. Throws `Error` if
/// the generator fails.
std::string make_secret();

/// Finds the secret to use, and checks it.
///
/// @param given The caller's secret, which takes precedence over THINWIRE_SECRET.
/// @return The secret without surrounding whitespace, or nothing if neither is set.
/// @throws std::invalid_argument If the secret is not one line of text, or is weak: shorter than 32
///     characters, or with fewer than 8 distinct ones. Anyone who can reach a port can test guesses
///     offline.
std::optional<std::string> find_secret(std::optional<std::string> given = {});

}  // namespace thinwire
