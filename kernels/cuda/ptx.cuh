// All the inline PTX of the kernels, and their only way to shared memory. With it in one header,
// another header of this name can stand in for the GPU.
#pragma once

namespace ptx {

// The block's dynamic shared memory. No kernel declares a __shared__ variable of its own.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

// A 32-bit address in shared memory.
__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes, or if not `valid` to write zeros without reading `from`.
__device__ __forceinline__ void copy_async(unsigned to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(to), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are still in flight.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Loads four 8x8 matrices of 16-bit elements. Lane 8i + r gives the address of row r of matrix i.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(unsigned (&fragment)[4], unsigned row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row)
                 : "memory");
  }
}

// sums (16x8) += a (16xK) * b (Kx8), by a whole warp. K is 16, or 8 for TF32.
#define ORTGRAD_MMA(name, shape, type)                                                        \
  __device__ __forceinline__ void name(float (&sums)[4], const unsigned (&a)[4], unsigned b0, \
                                       unsigned b1) {                                         \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                      \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));             \
  }
ORTGRAD_MMA(mma_bf16, "m16n8k16", "bf16")
ORTGRAD_MMA(mma_f16, "m16n8k16", "f16")
ORTGRAD_MMA(mma_tf32, "m16n8k8", "tf32")
#undef ORTGRAD_MMA

// Bits that the tensor cores, which ignore the lowest 13, take for the nearest TF32. Ties go to even,
// or before sm_90 away from zero.
__device__ __forceinline__ unsigned round_to_tf32(float value) {
  unsigned bits = __float_as_uint(value);
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  if (isfinite(value)) bits += 0x1000;
#endif
  return bits;
}

// Two floats rounded to nearest even, `low` in the lower 16 bits.
__device__ __forceinline__ unsigned pack_bf16(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

__device__ __forceinline__ unsigned pack_f16(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

__device__ __forceinline__ float widen_f16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

}  // namespace ptx
