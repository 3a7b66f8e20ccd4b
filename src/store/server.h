#pragma once

#include "store/meetings.h"
#include "store/repeats.h"

namespace thinwire::kv {

/// One rank's shards of one store. It lives on the event loop, and is told all else by its workers.
class Server final : public RpcService::Handler, public std::enable_shared_from_this<Server> {
 public:
  Server(RpcService& service, std::uint64_t address, int rank, int group_size)
      : service_(&service), address_(address), rank_(rank), group_size_(group_size) {}

  std::size_t largest_body() const override { return largest_body_; }
  void serve(int peer, Message request, RpcService::Answer answer) override;
  void on_departure(int peer) override;
  void on_stop(const std::exception_ptr& error) override;
  bool idle() const override { return true; }

 private:
  void greet(const Terms& terms);
  void meet(int peer, const std::string& topic, ByteReader& reader, Buffer body,
            RpcService::Answer answer);
  void declare(const std::string& key, ByteReader& reader);
  void notify(const std::string& key, int server, const Sequencer::Notice& notice);
  void lose_server(Rounds& rounds, int server);
  /// `digest` identifies the request among those of all workers.
  void write(int peer, std::uint64_t digest, const std::string& key, ByteReader& reader,
             const Buffer& body);
  Message optimize(int peer, std::uint64_t digest, ByteReader& reader);
  void change_optimizers(const Optimizers& given, bool changes);
  void pull(int peer, Rounds& rounds, ByteReader& reader, const Buffer& body,
            RpcService::Answer answer);
  void on_peer_closed(int worker, const std::exception_ptr& loss);
  void watch();

  Rounds& rounds_of(const std::string& key);
  const Optimizer& optimizer_of(const std::string& key) const;
  Duration now() const { return service_->loop().now(); }

  RpcService* service_;  // Null once stopped.
  const std::uint64_t address_;
  const int rank_;
  const int group_size_;

  Team team_;
  Meetings meetings_{team_};
  std::map<std::string, Rounds> keys_;
  Optimizers optimizers_{{"", {}}};
  RepeatedCalls writes_;
  RepeatedCalls optimizer_calls_;
  std::size_t largest_body_ = Frame::kMaxSize;
  RpcService::Answer lingering_;  // This rank's own worker, which has left.

  std::vector<std::shared_ptr<int>> tokens_;  // By worker. Each answer that is owed shares one.
  int checks_ = 0;
  Duration last_request_{};
  Duration last_progress_{};  // Those that only wait do not count.
};

}  // namespace thinwire::kv
