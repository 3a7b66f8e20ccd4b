#pragma once

#include "store/rounds.h"

namespace thinwire::kv {

/// Where workers wait for each other, and compare what they have come for. Unlike a collective of
/// their group, one that fails harms nothing, and in async mode it does without those who have
/// gone.
class Meetings {
 public:
  explicit Meetings(const Team& team) : team_(team) {}

  struct Arrival {
    std::string title;
    Buffer body;               ///< All get that of worker 0.
    bool needs_first;          ///< Whether it cannot do without worker 0.
    std::exception_ptr error;  ///< For all to raise.
    RpcService::Answer answer;
    Duration since;
  };

  void arrive(const std::string& topic, int worker, Arrival arrival);
  void release();
  void expire(Duration deadline);

 private:
  using Meeting = std::map<int, Arrival>;

  std::vector<int> absent(const Meeting& meeting) const;
  bool conclude(const Meeting& meeting) const;

  const Team& team_;
  std::map<std::string, Meeting> meetings_;
};

}  // namespace thinwire::kv
