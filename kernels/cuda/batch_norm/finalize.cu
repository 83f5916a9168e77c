// Merges the partial sums of channel_sums.cu, and writes batch norm's per-channel outputs and each
// channel's Affine. One block handles one channel, whose partial sums are contiguous.
#include "affine.cuh"

__global__ void __launch_bounds__(kThreads)
    finalize_forward(const float* partials, i64 parts, ForwardSettings settings, const float* scale,
                     const float* bias, const float* mean, const float* variance,
                     float* running_mean, float* running_variance, float* saved_mean,
                     float* saved_inv_std, float* affines) {
  const Forward forward = {settings,         scale,      bias,         mean, variance, running_mean,
                           running_variance, saved_mean, saved_inv_std};
  const float origin =
      parts ? reinterpret_cast<const Moments*>(partials)[blockIdx.x * parts].center : 0;
  const Totals totals = merge_parts<Moments>(partials, parts, origin);
  if (threadIdx.x > 0) return;
  reinterpret_cast<Affine*>(affines)[blockIdx.x] = forward.finalize(totals, origin);
}

__global__ void __launch_bounds__(kThreads)
    finalize_gradient(const float* partials, i64 parts, i64 count, const float* scale,
                      const float* saved_mean, const float* saved_inv_std, float* dscale,
                      float* dbias, float* affines) {
  const Gradient gradient = {count, scale, saved_mean, saved_inv_std, dscale, dbias};
  const Totals totals = merge_parts<GradientSums>(partials, parts);
  if (threadIdx.x > 0) return;
  reinterpret_cast<Affine*>(affines)[blockIdx.x] = gradient.finalize(totals);
  if (!parts) put(dscale, 0);  // An empty sum is zero, even if a saved statistic is NaN.
}
