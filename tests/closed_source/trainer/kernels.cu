// The trainer's kernels. Their names say nothing, as in a binary that hides its work. Each has one thread for
// each of `count` items, and all matrices hold `width` numbers for each token.
#define KERNEL(name, ...) extern "C" __global__ void name(long count, long width, __VA_ARGS__)
#define EACH(item)                                              \
  const long item = 1L * blockIdx.x * blockDim.x + threadIdx.x; \
  if (item >= count) return

// Initial weights.
KERNEL(k0, float* weights) {
  EACH(i);
  weights[i] = 0.02F * __sinf(static_cast<float>(i % 7919));
}

// The embedding, and its gradient.
KERNEL(k1, float* out, const int* tokens, const float* table) {
  EACH(i);
  out[i] = table[tokens[i / width] * width + i % width];
}

KERNEL(k2, float* table, const int* tokens, const float* out) {
  EACH(i);
  atomicAdd(&table[tokens[i / width] * width + i % width], out[i]);
}

// An RMS norm with a gain and a bias, and its gradients.
KERNEL(k3, float* out, float* scales, const float* in, const float* gain, const float* bias) {
  EACH(token);
  float squares = 0;
  for (long c = 0; c < width; ++c) squares += in[token * width + c] * in[token * width + c];
  scales[token] = rsqrtf(squares / width + 1e-5F);
  for (long c = 0; c < width; ++c)
    out[token * width + c] = in[token * width + c] * scales[token] * gain[c] + bias[c];
}

KERNEL(k4, float* d_in, float* d_gain, float* d_bias, const float* d_out, const float* in,
       const float* scales, const float* gain) {
  EACH(token);
  const float scale = scales[token];
  float along = 0;
  for (long c = 0; c < width; ++c) along += d_out[token * width + c] * gain[c] * in[token * width + c];
  for (long c = 0; c < width; ++c) {
    const long i = token * width + c;
    d_in[i] += scale * (d_out[i] * gain[c] - in[i] * scale * scale * along / width);
    atomicAdd(&d_gain[c], d_out[i] * in[i] * scale);
    atomicAdd(&d_bias[c], d_out[i]);
  }
}

// ReLU, and its gradient.
KERNEL(k5, float* values) {
  EACH(i);
  values[i] = fmaxf(values[i], 0);
}

KERNEL(k6, float* d_values, const float* values) {
  EACH(i);
  if (values[i] <= 0) d_values[i] = 0;
}

// A residual connection.
KERNEL(k7, float* out, const float* in, const float* branch) {
  EACH(i);
  out[i] = in[i] + branch[i];
}

// A bias's gradient.
KERNEL(k8, float* d_bias, const float* d_out) {
  EACH(i);
  atomicAdd(&d_bias[i % width], d_out[i]);
}

// Cross entropy, whose gradient replaces the logits.
KERNEL(k9, float* logits, float* loss, const int* targets) {
  EACH(token);
  float* row = logits + token * width;
  float sum = 0;
  for (long c = 0; c < width; ++c) sum += __expf(row[c]);
  atomicAdd(loss, (__logf(sum) - row[targets[token]]) / count);
  for (long c = 0; c < width; ++c) row[c] = (__expf(row[c]) / sum - (c == targets[token])) / count;
}

// The optimizer: Adam without its bias correction.
KERNEL(k10, float* weights, const float* gradients, float* means, float* squares) {
  EACH(i);
  means[i] = 0.9F * means[i] + 0.1F * gradients[i];
  squares[i] = 0.99F * squares[i] + 0.01F * gradients[i] * gradients[i];
  weights[i] -= 1e-3F * means[i] / (sqrtf(squares[i]) + 1e-8F);
}
