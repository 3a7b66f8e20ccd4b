#include "thinwire/transport/secret.h"

#include <utf8.h>

#include <cstdlib>
#include <set>

#include "core/require.h"
#include "core/text.h"
#include "transport/tcp/token.h"

namespace thinwire {

std::string make_secret() { return tcp::random_name() + tcp::random_name(); }

std::optional<std::string> find_secret(std::optional<std::string> given) {
  constexpr std::size_t kMinLength = 32;
  constexpr std::size_t kMinDistinct = 8;

  if (const char* const variable = std::getenv("THINWIRE_SECRET"); !given && variable != nullptr) {
    // An empty value, as from $(cat missing-file), must not switch encryption off.
    require(!trimmed(variable).empty(),
            "THINWIRE_SECRET is empty: unset it, or set it to what `thinwire secret` prints");
    given = variable;
  }
  if (!given) return std::nullopt;
  std::string secret(trimmed(*given));
  require(printable(secret, secret.size()) == secret,
          "the secret must be one line of text: is it in UTF-16, or is there more in its file?");
  const std::u32string characters = utf8::utf8to32(std::string_view(secret));
  const std::set distinct(characters.begin(), characters.end());
  require(characters.size() >= kMinLength && distinct.size() >= kMinDistinct,
          cat("the secret is too weak: it needs at least ", kMinLength,
              " random characters. `thinwire secret` makes one"));
  return secret;
}

}  // namespace thinwire
