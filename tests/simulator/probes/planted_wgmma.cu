// One stage's life with wgmma, and each way to get it wrong. A comment marks the line that a fault
// must name. It runs as a block of 128 threads, from 4096 bytes of ones to 128 floats.
#include "conv/gemm/warpgroups.cuh"

enum Mistake {
  kNone,
  kNoWaitForTheCopy,
  kNoProxyFence,
  kProxyFenceBeforeTheWait,
  kProxyFenceInOneWarp,
  kProxyFenceAfterTheBarrier,
  kStoreAfterTheProxyFence,
  kNoBarrier,
  kNoFence,
  kSumsSetAfterTheFence,
  kDescriptorPastTheEnd,
  kUnknownSwizzle,
  kWarpsDisagree,
  kAWarpStaysOut,
  kNoCommit,
  kOneWaitTooFew,
  kCopyBeforeTheWait,
  kCopyBeforeTheBarrier,
  kExitInFlight,
};

using Tile = OperandTile<bf16, 64, Reduce::kAlongRows>;

DEVICE void fill(const Words* ones, unsigned tile, int mistake) {
  for (unsigned i = threadIdx.x; i < 256; i += 128) ptx::copy_async(tile + 16 * i, ones + i, true);
  ptx::commit_copies();
  if (mistake == kProxyFenceBeforeTheWait) ptx::fence_proxy_async();
  if (mistake != kNoWaitForTheCopy) ptx::wait_for_copies<0>();
  const bool fences = mistake != kNoProxyFence && mistake != kProxyFenceBeforeTheWait &&
                      mistake != kProxyFenceAfterTheBarrier &&
                      (mistake != kProxyFenceInOneWarp || threadIdx.x < 32);
  if (fences) ptx::fence_proxy_async();
  if (mistake == kStoreAfterTheProxyFence)
    shared_at<int>(ptx::shared_memory() + 16 * threadIdx.x) = 0;
  if (mistake != kNoBarrier) __syncthreads();
  if (mistake == kProxyFenceAfterTheBarrier) ptx::fence_proxy_async();
}

__global__ void stage_life(const unsigned* in, float* out, int mistake) {
  const auto* ones = reinterpret_cast<const Words*>(in);
  const unsigned tile = ptx::shared_address(ptx::shared_memory()), warp = threadIdx.x / 32;
  fill(ones, tile, mistake);

  u64 matrix = descriptor<Tile, 64>(tile, 0, mistake == kWarpsDisagree && warp == 2);
  if (mistake == kDescriptorPastTheEnd) matrix += 32;
  if (mistake == kUnknownSwizzle) matrix ^= 1ull << 62;
  float sums[8][4] = {};
  if (mistake != kNoFence) ptx::wgmma_fence();
  if (mistake == kSumsSetAfterTheFence) sums[7][3] = 1;
  if (mistake != kAWarpStaysOut || warp < 3) {
    ptx::wgmma_bf16<false>(sums, matrix, matrix);  // multiply
  }
  if (mistake != kNoCommit) ptx::wgmma_commit();
  if (mistake == kExitInFlight) return;

  const bool waits = mistake != kOneWaitTooFew && mistake != kCopyBeforeTheWait;
  if (waits) ptx::wgmma_wait<0>();
  if (!waits) ptx::wgmma_wait<1>();
  if (mistake != kCopyBeforeTheWait) {
    out[threadIdx.x] = sums[7][3];  // read
  }
  if (mistake != kCopyBeforeTheBarrier) __syncthreads();
  if (warp == 3) {
    ptx::copy_async(tile + 64 * (threadIdx.x % 32), ones, true);  // refill
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }
}
