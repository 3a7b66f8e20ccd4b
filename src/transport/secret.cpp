#include "thinwire/transport/secret.h"

#include <set>
#include <stdexcept>

#include "core/text.h"
#include "transport/tcp/token.h"

namespace thinwire {

std::string make_secret() { return tcp::random_name() + tcp::random_name(); }

std::optional<std::string> find_secret(std::optional<std::string> given) {
  constexpr std::size_t kShortest = 32;
  constexpr std::size_t kFewestDistinct = 8;
  constexpr std::string_view kBlanks = " \t\r\n";
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

  if (!given) given = environment("THINWIRE_SECRET");
  if (!given) return std::nullopt;
  std::string& secret = *given;
  if (secret.starts_with(kByteOrderMark)) secret.erase(0, kByteOrderMark.size());
  secret.erase(secret.find_last_not_of(kBlanks) + 1).erase(0, secret.find_first_not_of(kBlanks));
  if (secret.size() < kShortest ||
      std::set(secret.begin(), secret.end()).size() < kFewestDistinct) {
    throw std::invalid_argument(cat("the secret is too weak: it needs at least ", kShortest,
                                    " random characters. `thinwire secret` makes one"));
  }
  return given;
}

}  // namespace thinwire
