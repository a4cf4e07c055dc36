// Arithmetic on one token's row.
#pragma once

#include "kernels/table.h"
#include "simd/vector.h"

namespace sapwood::SAPWOOD_ISA {

// Quantises up to kLanes blocks at once, so that their scales and sums each fill a vector.
inline void quantize_blocks(const float* x, int count, QuantizedBlock* blocks, size_t stride) {
  I32 parts[kLanes];
  const auto part = [&](int b) { return parts[min(b, count - 1)]; };
  for (int b = 0; b < count; ++b) {
    // Magnitudes are compared as integers, so that a NaN wins and reaches the scale.
    I32 largest{};
    SAPWOOD_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      largest = max(largest, load<I32>(x + b * kBlock + i) & 0x7fffffff);
    }
    parts[b] = largest;
  }
  const F32 limits = F32(reduce_each(part, [](I32 a, I32 b) { return max(a, b); }));
  const F32 inverses = limits > 0x1p-100f ? 127.0f / limits : F32{}, scales = limits / 127.0f;
  for (int b = 0; b < count; ++b) {
    U32 sums{};  // The first half's sum in the low 16 bits, the second's above it.
    SAPWOOD_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      const U32 codes =
          U32(load<F32>(x + b * kBlock + i) * inverses[b] + kRounder) - U32(splat(kRounder));
      store(blocks[b * stride].codes + i, __builtin_convertvector(codes, Vector<uint8_t, kLanes>));
      sums += i < kBlock / 2 ? codes : codes << 16;
    }
    parts[b] = I32(sums);
  }
  const U32 both = U32(reduce_each(part, [](I32 a, I32 b) { return I32(U32(a) + U32(b)); }));
  const I32 first = I32(both << 16) >> 16, second = I32(both - U32(first)) >> 16;
  const F32 totals = scales * to_float(first + second);
  for (int b = 0; b < count; ++b) {
    QuantizedBlock& block = blocks[b * stride];
    block.scale = scales[b];
    block.sum = totals[b];
    block.half_starts[0] = -128 * (block.half_sums[0] = int16_t(first[b]));
    block.half_starts[1] = -128 * (block.half_sums[1] = int16_t(second[b]));
  }
}

inline void quantize(const float* x, int width, QuantizedBlock* blocks, size_t stride) {
  for (int b = 0; b < width / kBlock; b += kLanes) {
    quantize_blocks(x + b * kBlock, min(kLanes, width / kBlock - b), blocks + b * stride, stride);
  }
}

SAPWOOD_INLINE float sum_squares(const float* x, int width) {
  F32 squares{};
  for (int i = 0; i < width; i += kLanes) {
    const F32 value = load_up_to(x + i, width - i);
    squares = mul_add(value, value, squares);
  }
  return sum_lanes<float>(squares);
}

inline void rms_norm(const float* x, const float* weight, int width, float eps, float* out) {
  const float scale = 1 / __builtin_sqrtf(sum_squares(x, width) / float(width) + eps);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_up_to(out + i, left, load_up_to(x + i, left) * scale * load_up_to(weight + i, left));
  }
}

inline void add(const float* a, const float* b, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_up_to(out + i, left, load_up_to(a + i, left) + load_up_to(b + i, left));
  }
}

inline void multiply(const float* a, const float* b, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_up_to(out + i, left, load_up_to(a + i, left) * load_up_to(b + i, left));
  }
}

// sums: [token][kPanelRows].
inline void add_bias(const float* __restrict bias, int num_tokens, float* sums) {
  for (int t = 0; t < num_tokens; ++t)
    add(sums + t * kPanelRows, bias, kPanelRows, sums + t * kPanelRows);
}

// Turns each pair (x[i], x[half_width + i]). cos_sin holds the cosines, then the sines.
inline void rotate(const float* x, const float* cos_sin, int half_width, float* out) {
  for (int i = 0; i < half_width; i += kLanes) {
    const int left = half_width - i, j = half_width + i;
    const F32 a = load_up_to(x + i, left), b = load_up_to(x + j, left);
    const F32 cos = load_up_to(cos_sin + i, left), sin = load_up_to(cos_sin + j, left);
    store_up_to(out + i, left, a * cos - b * sin);
    store_up_to(out + j, left, b * cos + a * sin);
  }
}

// The normal distribution's CDF, to 10^-7, by formula 7.1.26 of Abramowitz and Stegun.
SAPWOOD_INLINE F32 cumulative_probability(F32 x) {
  const F32 t = 1.0f / mul_add(max(x, -x), splat(0.2316419f), splat(1));
  F32 series = mul_add(splat(0.5307027f), t, splat(-0.7265760f));
  series = mul_add(series, t, splat(0.7107069f));
  series = mul_add(series, t, splat(-0.1422484f));
  series = mul_add(series, t, splat(0.1274148f));
  const F32 tail = series * t * exp2(x * x * (-0.5f * kLog2E));
  return x > 0.0f ? 1.0f - tail : tail;
}

SAPWOOD_INLINE F32 apply(Nonlinearity kind, F32 x) {
  if (kind == Nonlinearity::kGelu) return x * cumulative_probability(x);
  if (kind == Nonlinearity::kSigmoid) return x == x ? sigmoid(x) : x;
  const F32 inner = kind == Nonlinearity::kSilu ? x : x * (1.5957691f + 0.071354816f * x * x);
  return x / (1.0f + exp2(min(inner * -kLog2E, splat(100))));
}

// Chooses the function once for several vectors, so that their operations can overlap.
template <int kVectors>
SAPWOOD_INLINE void apply(Nonlinearity kind, F32 (&x)[kVectors]) {
  if (kind == Nonlinearity::kSilu) {
    SAPWOOD_UNROLL for (F32& each : x) each = apply(Nonlinearity::kSilu, each);
  } else {
    for (F32& each : x) each = apply(kind, each);
  }
}

// out = f(x) * up. `up` may be null.
inline void activate(Nonlinearity kind, const float* x, const float* up, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    const F32 value = apply(kind, load_up_to(x + i, left));
    store_up_to(out + i, left, up ? value * load_up_to(up + i, left) : value);
  }
}

inline void layer_norm(const float* x, const float* weight, const float* bias, int width, float eps,
                       float* out) {
  F32 sums{};
  for (int i = 0; i < width; i += kLanes) sums += load_up_to(x + i, width - i);
  const float mean = sum_lanes<float>(sums) / float(width);
  for (int i = 0; i < width; i += kLanes) {
    store_up_to(out + i, width - i, load_up_to(x + i, width - i) - mean);
  }
  rms_norm(out, weight, width, eps, out);
  add(out, bias, width, out);
}

// out = x * factor + base. `base` may be null.
inline void add_scaled(const float* x, float factor, const float* base, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const F32 value = load_up_to(x + i, width - i) * factor;
    store_up_to(out + i, width - i, base ? value + load_up_to(base + i, width - i) : value);
  }
}

inline void cap(const float* x, float limit, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const F32 value = load_up_to(x + i, width - i);
    store_up_to(out + i, width - i, value == value ? soft_cap(value, limit) : value);
  }
}

}  // namespace sapwood::SAPWOOD_ISA
