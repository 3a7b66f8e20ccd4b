#pragma once

namespace thinwire {

/// How many threads, the caller's included, share the coding of a large tensor. The default is the
/// cores that this process may use, divided by LOCAL_WORLD_SIZE, and at most 8. Results do not
/// depend on it.
int num_threads();
void set_num_threads(int threads);

}  // namespace thinwire
