// The functions of ptx.cuh for which sm_75 has no instruction, built from those that it has. There
// is no PTX here, so the simulator runs this file as it is.
#pragma once

namespace ptx {

// A copy goes through registers, and is complete when it returns.
__device__ __forceinline__ void copy_part_async(unsigned to, const void* from, unsigned bytes) {
  struct alignas(16) Words {
    unsigned items[4];
  } words{};
  if (bytes) words = *static_cast<const Words*>(from);
  if (bytes % 16) {
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
      if (bytes < 4 * i + 4) words.items[i] &= bytes > 4 * i ? (1u << bytes % 4 * 8) - 1 : 0;
    }
  }
  *reinterpret_cast<Words*>(shared_memory() + (to - shared_address(shared_memory()))) = words;
}

__device__ __forceinline__ void copy_async(unsigned to, const void* from, bool valid) {
  copy_part_async(to, from, valid ? 16 : 0);
}

__device__ __forceinline__ void commit_copies() {}

// A copy writes words, which its thread may read as another type. So the compiler must be told to
// keep that read behind the wait.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("" ::: "memory");
}

__device__ __forceinline__ void mma_f16(float (&sums)[4], const unsigned (&a)[4], unsigned b0,
                                        unsigned b1) {
  mma_f16_k8(sums, a[0], a[1], b0);
  mma_f16_k8(sums, a[2], a[3], b1);
}

// Gives the bits that later GPUs give: ties go to even, and every NaN becomes 0x7fff.
__device__ __forceinline__ unsigned pack_bf16(float low, float high) {
  const auto rounded = [](float value) {
    const unsigned bits = __float_as_uint(value);
    return isnan(value) ? 0x7fff0000 : bits + 0x7fff + (bits >> 16 & 1);
  };
  return __byte_perm(rounded(low), rounded(high), 0x7632);
}

__device__ __forceinline__ unsigned pack_f16(float low, float high) {
  return narrow_f16(low) | static_cast<unsigned>(narrow_f16(high)) << 16;
}

}  // namespace ptx
