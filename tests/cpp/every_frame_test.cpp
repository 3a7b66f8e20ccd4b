// Every operation of a fixed group meets a dropped connection, a killed rank and a frozen rank, at
// each frame in turn: as that leaves, and as it arrives.

#include "scenes.h"
#include "strike.h"

namespace thinwire::test {
namespace {

using namespace std::literals;

// All that a rank has, and that a checkpoint would hold.
struct Holdings {
  explicit Holdings(const Actor& actor) : x(actor.x), out(actor.out), state(actor.state()) {
    if (actor.has_p) p = actor.window->p();
    if (actor.group.rank() == 0) file = read_file(actor.file);
  }

  Floats x;
  Floats out;
  StateDict state;
  std::string file;
  double p = 1;
};
using AllHoldings = std::vector<Holdings>;

AllHoldings holdings_of(const Job& job) { return {job.actors.begin(), job.actors.end()}; }

void expect_success(const Job& job) {
  for (const Actor& actor : job.actors) {
    if (actor.error) std::rethrow_exception(actor.error);
  }
}

// New values, so that a second call differs from the first.
void advance(Job& job) {
  job.play();
  expect_success(job);
  for (Actor& actor : job.actors) std::reverse(actor.x.begin(), actor.x.end());
  job.loop->run_for(20ms);
}

void expect_blamed(const std::exception_ptr& error, const Strike& strike) {
  try {
    std::rethrow_exception(error);
  } catch (const PeerLostError& loss) {
    EXPECT_TRUE(loss.rank() == strike.victim || loss.rank() == strike.far_end) << loss.what();
  } catch (const std::exception& other) {
    ADD_FAILURE() << "no PeerLostError: " << other.what();
  }
}

// Each slot and copy of a window is written whole or not at all, and always where both ends are
// unharmed.
void expect_whole_writes(int rank, const StateDict& state, const StateDict& before,
                         const StateDict& after, const Strike& strike) {
  for (const auto& [name, record] : state.streams) {
    if (name == "own" || record == after.streams.at(name)) continue;
    const int peer = std::stoi(name.substr(name.find(' ')));
    EXPECT_EQ(record, before.streams.at(name)) << name;
    EXPECT_TRUE(peer == strike.victim || (rank == strike.victim && peer == strike.far_end)) << name;
  }
}

class AtEveryFrame : public testing::TestWithParam<std::size_t> {
 protected:
  const Scene& scene() const { return scenes()[GetParam()]; }

  void check(const Actor& actor, const Strike& strike, const Holdings& before,
             const Holdings& after) const {
    SCOPED_TRACE(testing::Message() << "rank " << actor.group.rank());
    const Holdings now(actor);
    if (actor.error) expect_blamed(actor.error, strike);
    const Duration waited = *actor.ended - strike.time;
    // A failed split aborts, which blocks, so here each rank's farewell delays all the others.
    const Duration farewells = scene().name == "split"sv ? 2s : 0s;
    const GroupOptions& options = actor.group.options();
    const Duration silence =
        strike.blow == Blow::kFreeze ? options.heartbeat_timeout.value_or(options.timeout) : 0s;
    EXPECT_LT(waited, std::max<Duration>(silence * 11 / 10, 1s) + farewells);

    const Holdings& expected = actor.error ? before : after;
    EXPECT_TRUE(actor.error || same_bits(now.out, after.out));
    EXPECT_TRUE(now.file == expected.file);
    if (scene().pattern == Pattern::kPushSum) {
      // It has kept its own share, and those that it does not know to have arrived.
      const double kept = now.p / before.p;
      for (std::size_t i = 0; i < now.x.size(); ++i)
        ASSERT_NEAR(now.x[i], kept * before.x[i], 1e-6);
    } else {
      EXPECT_TRUE(same_bits(now.x, before.x));
    }
    if (actor.window) {
      expect_whole_writes(actor.group.rank(), now.state, before.state, after.state, strike);
    } else {
      EXPECT_TRUE(now.state.streams == expected.state.streams);
    }
  }
};

TEST_P(AtEveryFrame, ARankFinishesAsIfUndisturbedOrNamesTheLostOneAndKeepsItsState) {
  for (unsigned seed = 0; seed < seed_count(); ++seed) {
    Job undisturbed(scene(), seed);
    advance(undisturbed);
    const AllHoldings before = holdings_of(undisturbed);
    undisturbed.play();
    expect_success(undisturbed);
    const AllHoldings after = holdings_of(undisturbed);

    for (const Blow blow : kBlows) {
      int failures = 0;
      for (int passages = 0; !HasFailure(); ++passages) {
        Job job(scene(), seed);
        advance(job);
        Strike strike{blow, passages};
        strike.aim_at(job);
        job.play();
        if (!strike.landed()) break;
        SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << strike);
        for (const Actor& actor : job.actors) {
          const int rank = actor.group.rank();
          failures += actor.error ? 1 : 0;
          if (!strike.took(rank)) check(actor, strike, before[rank], after[rank]);
        }
      }
      EXPECT_TRUE(failures > 0 || HasFailure());
    }
  }
}

// A failure leaves the state that was there before, as the test above shows. So this is the retry.
TEST_P(AtEveryFrame, ANewJobWithThatStateEqualsTheUndisturbedOne) {
  for (unsigned seed = 0; seed < seed_count(); ++seed) {
    Job undisturbed(scene(), seed);
    advance(undisturbed);
    const AllHoldings before = holdings_of(undisturbed);
    Job retry(scene(), seed);
    if (undisturbed.actors[0].store) {
      const ScratchFile file;
      undisturbed.actors[0].store->save(file.path);
      retry.play([&](Actor& actor) { actor.store->load(file.path, actor.waiter()); });
    }
    for (Actor& actor : retry.actors) {
      std::ranges::copy(before[actor.group.rank()].x, actor.x.begin());
      actor.load(before[actor.group.rank()].state);
    }
    for (Job* job : {&undisturbed, &retry}) {
      job->play();
      expect_success(*job);
    }
    for (const Actor& actor : retry.actors) {
      const Holdings got(actor);
      const Holdings expected(undisturbed.actors[actor.group.rank()]);
      EXPECT_TRUE(same_bits(got.x, expected.x) && same_bits(got.out, expected.out));
      EXPECT_TRUE(got.state.streams == expected.state.streams && got.file == expected.file);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Faults, AtEveryFrame, testing::Range<std::size_t>(0, scenes().size()),
                         [](const auto& info) { return std::string(scenes()[info.param].name); });

}  // namespace
}  // namespace thinwire::test
