#pragma once

#include "swarm/lobby.h"

namespace thinwire::p2p {

/// A peer's side of matchmaking: it finds the host, and follows it when that changes.
class Search : public std::enable_shared_from_this<Search> {
 public:
  using Found = std::function<void(const Join::Answer&)>;

  Search(Self& self, Calls& calls, Roster& roster, Join join, Found found);

  void start() { ask(roster_.host()); }
  void cancel();
  /// Why it has found nothing yet.
  const std::string& trouble() const { return trouble_; }

 private:
  void ask(const std::optional<Contact>& host);
  void on_reply(const ReplyTo<Join>& reply);
  void decline(const Party& party);
  void retry_later();

  Self& self_;
  Calls& calls_;
  Roster& roster_;
  const Duration begun_;
  Join join_;
  Found found_;
  std::optional<Contact> host_;  // While it has the request.
  std::string trouble_;
};

}  // namespace thinwire::p2p
