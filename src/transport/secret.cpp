#include "thinwire/transport/secret.h"

#include <utf8.h>

#include <cstdlib>
#include <set>
#include <stdexcept>

#include "core/text.h"
#include "transport/tcp/token.h"

namespace thinwire {

std::string make_secret() { return tcp::random_name() + tcp::random_name(); }

std::optional<std::string> find_secret(std::optional<std::string> given) {
  constexpr std::size_t kShortest = 32;
  constexpr std::size_t kFewestDistinct = 8;

  if (const char* const set = std::getenv("THINWIRE_SECRET"); !given && set != nullptr) {
    // As after $(cat missing-file), which must not switch encryption off.
    if (trimmed(set).empty()) {
      throw std::invalid_argument(
          "THINWIRE_SECRET is empty: unset it, or set it to what `thinwire secret` prints");
    }
    given = set;
  }
  if (!given) return std::nullopt;
  std::string secret(trimmed(*given));
  if (printable(secret, secret.size()) != secret) {
    throw std::invalid_argument(
        "the secret must be one line of text: is it in UTF-16, or is there more in its file?");
  }
  const std::u32string characters = utf8::utf8to32(std::string_view(secret));
  if (characters.size() < kShortest ||
      std::set(characters.begin(), characters.end()).size() < kFewestDistinct) {
    throw std::invalid_argument(cat("the secret is too weak: it needs at least ", kShortest,
                                    " random characters. `thinwire secret` makes one"));
  }
  return secret;
}

}  // namespace thinwire
