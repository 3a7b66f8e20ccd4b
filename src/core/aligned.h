#pragma once

// An allocator and a vector for arrays that SIMD kernels work on.

#include <sys/mman.h>

#include <cstddef>
#include <new>
#include <vector>

namespace thinwire {

inline constexpr std::size_t kHugePage = std::size_t{2} << 20;

/// Aligns an array to a cache line, and asks for huge pages if the array fills at least two.
template <class T>
struct AlignedAllocator {
  using value_type = T;

  AlignedAllocator() = default;
  template <class Other>
  explicit AlignedAllocator(const AlignedAllocator<Other>& /*other*/) {}

  T* allocate(std::size_t count) {
    void* const memory = ::operator new(count * sizeof(T), alignment(count));
    if (is_huge(count)) ::madvise(memory, count * sizeof(T), MADV_HUGEPAGE);
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, std::size_t count) { ::operator delete(memory, alignment(count)); }

  bool operator==(const AlignedAllocator&) const = default;

 private:
  static bool is_huge(std::size_t count) { return count * sizeof(T) >= 2 * kHugePage; }
  static std::align_val_t alignment(std::size_t count) {
    return std::align_val_t{is_huge(count) ? kHugePage : 64};
  }
};

template <class T>
using AlignedVector = std::vector<T, AlignedAllocator<T>>;

}  // namespace thinwire
