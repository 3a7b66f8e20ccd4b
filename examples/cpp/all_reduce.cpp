// Averages a vector over all ranks, at 8 bits per value. Try: thinwire run -n 3 ./all_reduce

#include <thinwire/thinwire.h>

#include <iostream>
#include <vector>

int main() try {
  thinwire::Group group = thinwire::init();
  std::vector<float> values(1'000'000, static_cast<float>(group.rank() + 1));
  group.all_reduce({.x = values, .codec = "int8"}, {.op = thinwire::ReduceOp::kMean});
  std::cout << "the mean over " << group.size() << " ranks is " << values.back() << '\n';
  group.close();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
