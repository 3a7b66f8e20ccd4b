// A ZeRO training step in C++. Gradients are reduce-scattered at 4 bits, each rank updates its
// shard of the weights, and the shards are all-gathered at 8 bits. Try: mpirun -n 3 ./sharded

#include <thinwire/thinwire.h>

#include <cmath>
#include <iostream>
#include <vector>

int main() try {
  thinwire::Group group = thinwire::init();
  constexpr std::size_t kCount = 100'000;
  thinwire::Sizes sizes(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    sizes[rank] = thinwire::scattered_range(kCount, rank, group.size()).count;
  }
  // Each rank pulls the weights towards a target of its own, and the targets' mean is sin(i).
  const float offset = static_cast<float>(group.rank()) - static_cast<float>(group.size() - 1) / 2;
  const auto optimum = [](std::size_t i) { return std::sin(static_cast<float>(i)); };

  std::vector<float> weights(kCount);
  std::vector<float> gradient(kCount);
  std::vector<float> shard(sizes[group.rank()]);
  std::vector<float> mean(shard.size());
  for (int step = 0; step < 50; ++step) {
    for (std::size_t i = 0; i < kCount; ++i) gradient[i] = weights[i] - optimum(i) - offset;
    group.reduce_scatter({{.x = gradient, .codec = "int4+ef", .key = "gradient", .out = mean}},
                         {.op = thinwire::ReduceOp::kMean});
    for (std::size_t i = 0; i < shard.size(); ++i) shard[i] -= 0.2F * mean[i];
    group.all_gather({.x = shard, .codec = "int8", .out = weights}, sizes);
  }

  float max_error = 0;
  for (std::size_t i = 0; i < kCount; ++i)
    max_error = std::max(max_error, std::abs(weights[i] - optimum(i)));
  std::cout << "rank " << group.rank() << " over " << group.engine() << ": within " << max_error
            << " of the optimum\n";
  group.close();
  return max_error < 0.05F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
