#pragma once

// A base for test transports that observe or alter the frames of a real transport.

#include "thinwire/transport/network.h"

namespace thinwire::test {

/// Forwards calls to an inner transport. A subclass defines `send`, and may override the rest.
class Forwarding : public Network {
 public:
  explicit Forwarding(std::unique_ptr<Transport> inner) : inner_(std::move(inner)) {}

  void start(Receiver& receiver, const BufferPool& pool) override { inner_->start(receiver, pool); }
  int dial(const std::string& to) override { return dynamic_cast<Network&>(*inner_).dial(to); }
  void flush() override { inner_->flush(); }
  void disconnect(int peer) override { inner_->disconnect(peer); }
  Counters counters(int peer) override { return inner_->counters(peer); }

 protected:
  std::unique_ptr<Transport> inner_;
};

}  // namespace thinwire::test
