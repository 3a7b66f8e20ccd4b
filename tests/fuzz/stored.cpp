// Fuzz targets for saved state, store checkpoints, and a swarm's DHT records and snapshots.

#include "core/sha256.h"
#include "scenarios.h"
#include "swarm/peer_table.h"
#include "targets.h"

namespace thinwire::fuzz {
namespace {

using namespace std::chrono_literals;
using test::Floats;
using test::ScenarioJob;

// Together, these scenarios produce every kind of saved codec state.
constexpr const char* kStateful[] = {"all_reduce", "all_reduce_low_rank",    "gossip_average",
                                     "window_put", "window_accumulate",      "window_get",
                                     "store_push", "store_pull_differences", "store_push_rows"};

struct FinishedJob : ScenarioJob {
  explicit FinishedJob(const char* scenario)
      : ScenarioJob(test::find_scenario(scenario), /*seed=*/3) {
    run_scenario();
  }
};

// Replaces one entry of a valid state. If that state loads, the next operation must not hang.
bool run_state(Input input) {
  // Most inputs are rejected and leave the job unchanged, so the job is reused.
  static std::optional<FinishedJob> cached_jobs[std::size(kStateful)];
  const std::size_t scenario = input.choose(std::size(kStateful));
  if (!cached_jobs[scenario]) cached_jobs[scenario].emplace(kStateful[scenario]);
  ScenarioJob& job = *cached_jobs[scenario];
  StateDict state = job.workers[0].state();
  std::next(state.streams.begin(), input.choose(state.streams.size()))
      ->second.assign(input.rest().begin(), input.rest().end());
  const auto before = job.workers[0].state().streams;
  if (!accepted<std::invalid_argument>([&] { job.workers[0].load(state); })) {
    check_invariant(job.workers[0].state().streams == before, "a refused state changes nothing");
    return false;
  }
  job.run_scenario();
  cached_jobs[scenario].reset();
  return true;
}

std::vector<std::string> state_seeds() {
  std::vector<std::string> seeds;
  for (std::size_t scenario = 0; scenario < std::size(kStateful); ++scenario) {
    std::size_t position = 0;
    for (const auto& [key, record] : FinishedJob(kStateful[scenario]).workers[0].state().streams)
      seeds.push_back(seed({scenario, position++}, record));
  }
  return seeds;
}

struct SingleRankStore : test::Simulation {
  SingleRankStore() : Simulation(1) {}

  ParameterStore store{ranks[0]};
  test::ScratchFile file;
};

bool run_checkpoint(Input input) {
  SingleRankStore fixture;
  const Sha256::Sum checksum = Sha256::of(input.rest());
  std::ofstream(fixture.file.path, std::ios::binary) << text_of(input.rest()) << text_of(checksum);
  if (!accepted<std::invalid_argument>([&] { fixture.store.load(fixture.file.path); })) {
    check_invariant(fixture.store.keys().empty(), "a refused checkpoint changes nothing");
    return false;
  }
  if (fixture.store.keys() == std::vector<std::string>{"0"}) {
    const KeyInfo info = fixture.store.info(0);
    std::vector<std::byte> values(count_of(info.shape) * item_size(info.dtype));
    const TensorView view(values.data(), info.dtype, info.shape);
    fixture.store.pull(0, view);
    accepted<std::invalid_argument, Error>(
        [&] { fixture.store.wait(fixture.store.push(0, {view}).future); });
  }
  fixture.store.save(fixture.file.path);
  return true;
}

std::vector<std::string> checkpoint_seeds() {
  std::vector<std::string> seeds;
  for (const char* optimizer : {"add", "sgd", "adam", "adagrad"}) {
    SingleRankStore fixture;
    Floats values = test::normal(6, 1);
    const TensorView x(values.data(), DType::kFloat32, {3, 2});
    fixture.store.init(0, x);
    if (seeds.empty()) fixture.store.init("half", {values.data(), DType::kBFloat16, {5}});
    fixture.store.set_optimizer({optimizer});
    fixture.store.wait(fixture.store.push(0, {x}).future);
    fixture.store.save(fixture.file.path);
    seeds.push_back(test::read_file(fixture.file.path));
    seeds.back().resize(seeds.back().size() - sizeof(Sha256::Sum));
  }
  return seeds;
}

template <class Message>
Message round_trip(Bytes bytes) {
  auto message = p2p::unpack<Message>(text_of(bytes));
  const std::string packed = p2p::pack(message);
  check_invariant(p2p::pack(p2p::unpack<Message>(packed)) == packed,
                  "a message reads back as written");
  return message;
}

void store_and_expire(const std::vector<p2p::Record>& records) {
  p2p::RecordSet record_set;
  Duration now{};
  for (const p2p::Record& record : records) record_set.put(record, now += 1s);
  for (const p2p::Record& record : record_set.live(now))
    accepted([&] { round_trip<p2p::PeerRecord>(bytes_of(record.value)); });
  record_set.expire(now + Swarm::kLongestLifetime);
  check_invariant(record_set.bytes() == 0, "every record expires");
}

bool run_records(Input input) {
  const std::size_t kind = input.choose(3);
  return accepted([&] {
    if (kind == 0) return store_and_expire(round_trip<p2p::DhtRequest>(input.rest()).records);
    if (kind == 1)
      return store_and_expire(round_trip<p2p::DhtRequest::Response>(input.rest()).records);
    const Snapshot snapshot(BufferPool().copy(input.rest()), {}, {});
  });
}

std::vector<std::string> record_seeds() {
  const p2p::Contact contact{p2p::id_of_peer(1), "host:1", p2p::id_of_peer(2)};
  const p2p::PeerRecord peer{contact, PeerKind::kClient, "label", {1e6, true}, {}, {{"key", {}}}};
  const std::vector<p2p::Record> records{{"a", p2p::pack(peer), contact.id, 1, 6s},
                                         {"a", "later", contact.id, 2, 7s}};
  const Floats values = test::normal(20, 1);
  return {seed({0}, bytes_of(p2p::pack(p2p::DhtRequest{contact, {}, 5, records, true}))),
          seed({1}, bytes_of(p2p::pack(p2p::DhtRequest::Response{{contact}, records}))),
          seed({2}, Snapshot("about", {{values, "int8"}, {values}}).bytes().bytes())};
}

}  // namespace

const Target kState{"state", run_state, state_seeds};
const Target kCheckpoint{"checkpoint", run_checkpoint, checkpoint_seeds};
const Target kRecords{"records", run_records, record_seeds};

}  // namespace thinwire::fuzz
