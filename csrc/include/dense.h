// Matmul, convolution and attention: built once for each machine, and called from generated regions.
//
// Sizes and strides count elements, and any of them may be 0 or 1. Sums are in fp32, in an order that depends
// on the arguments and the thread count alone. When scratch memory runs out the context holds the fault, and the
// result is incomplete.
#ifndef NPU_DENSE_H
#define NPU_DENSE_H

namespace npu {

enum class Element : i64 { kF32, kBF16, kF16, kI8, kU8 };  // the integers only where a struct says so

// Receives rows [m0, m1) and columns [n0, n1) of a finished product: element (m, n) is tile[(m - m0) * ld + n - n0].
// Each element arrives exactly once, on any thread. n0 and ld are multiples of 16, and each row of the tile is
// 64-byte aligned and readable up to the next multiple of 16 columns.
typedef void (*Epilogue)(const void* closure, i64 batch, i64 m0, i64 m1, i64 n0, i64 n1, const float* tile, i64 ld);

// A contiguous [batch, m, n] tensor that the epilogue writes or reads, to be brought into cache during the arithmetic.
// It is only a hint, which is never dereferenced and may be left zero. It matters most where k is small.
struct Touched {
  const void* data;
  i64 element_bytes;
};

// A packed matrix is B[K, N] cut into strips of 16 columns, zero-padded, and contiguous. It is the same on every CPU.
//   f32 and f16:  [ceil(N / 16), packed_rows(K), 16]
//   bf16:         [ceil(N / 16), packed_rows(ceil(K / 2)), 16, 2], with rows 2i and 2i + 1 side by side
// The spare rows keep strips from being a multiple of 4 KiB apart, where they would evict each other from the cache.
constexpr i64 packed_rows(i64 rows) { return rows | 4; }

// C[batch, m, n] = sum over k of A[batch, m, k] * B[batch, k, n]
struct Matmul {
  Element element;  // of both A and B
  i64 batch, m, n, k;
  const void* a;
  i64 a_batch, a_m, a_k;
  const void* b;
  i64 b_batch, b_k, b_n;
  i64 b_packed;  // if not 0, b_k and b_n are ignored
  Epilogue epilogue;
  const void* closure;  // with no epilogue: where C goes, as contiguous fp32 [batch, m, n]
  Touched touched[2];
};

// The same for integers: A is kI8 or kU8, B is kI8 and never packed, and C and the epilogue's tile hold int32.
typedef Matmul IntegerMatmul;

// Where a position along k or n lies in memory, in bits: `first`, plus each digit of the position times its stride.
struct BitAxis {
  i64 first;
  struct {
    i64 size, stride;
  } digits[4];  // least significant first, and then zeros
};

// A number of any element type for each group of a quantised matrix. With no data it changes nothing.
struct Factor {
  const void* data;
  Element element;
  i64 k_group, n_group;  // the size of a group
  i64 batch, k_stride, n_stride;
};

// C[batch, m, n] = sum over k of A[batch, m, k] * ((code[batch, k, n] + bias - zero) * scale + offset)
// Weights that are not finite, or past 2^111, may count as NaN.
struct QuantisedMatmul {
  Element element;  // of A
  i64 batch, m, n, k;
  const void* a;
  i64 a_batch, a_m, a_k;
  const void* codes;
  i64 codes_batch;  // in bytes
  BitAxis along_k, along_n;
  i64 bias;
  Factor zero, scale, offset;
  // The types that the difference, the product and the sum go through. Only the first may be an integer, which wraps.
  // kF16 takes a value to 11 bits, whatever its exponent.
  Element rounding[3];
  Epilogue epilogue;
  const void* closure;
  Touched touched[2];
};

enum class Code { kI8, kU8, kI4, kU4 };

// How much of the formula a quantised matrix needs.
enum class Formula {
  kCode,       // the code alone
  kBF16Scale,  // code * scale, rounded to bf16, where the scale is a bf16
  kUnrounded,
  kRoundedOnce,  // at the end, to rounding[2]
  kWhole,
};

// quantised_matmul.cpp. A program builds only the instances that it calls.
template <Code, Formula> void npu_quantised_matmul(Context& ctx, const QuantisedMatmul& problem);

// Products of parts of A[batch, m, k] and B[batch, k, n], one for each of `count` integers. `ir.Grouping` says how.
struct GroupedMatmul {
  enum Grouping : i64 { kRows, kDepth, kChoices } grouping;
  Element element, out_element;
  i64 count, m, n, k;
  const void* a;
  i64 a_batch, a_m, a_k;
  const void* b;
  i64 b_batch, b_k, b_n;
  void* out;
  i64 out_batch, out_m, out_n;
  const void* groups;
  i64 groups_stride, groups_are_wide;  // int64, and otherwise int32
  int fault;                           // for offsets that decrease, or lie outside the matrix
};

// A 2-d convolution of fp32 images whose channel stride is 1. The epilogue sees batch 0, m = the flat index of
// (image, output row, output column), and n = the output channel.
struct Convolution {
  i64 images, height, width, channels;
  i64 out_height, out_width, out_channels;
  i64 kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  const float* input;
  i64 input_image, input_h, input_w;
  enum Method : i64 {
    kDirect,     // weight: packed B[(kernel row, kernel column, channel), output channel]
    kDepthwise,  // groups == channels == out_channels. weight: packed B[(kernel row, kernel column), channel]
  } method;
  const float* weight;
  Epilogue epilogue;
  const void* closure;  // with no epilogue: where the result goes, as contiguous fp32 [m, n]
  Touched touched[2];
};

// A tensor [batch, head, position, feature] whose last stride is 1.
struct Heads {
  void* data;
  i64 batch, head, position;
};

// Changes the scores of queries [q0, q1) and keys [k0, k1) in place. They lie as an Epilogue's tile does, and `head`
// is the flat index of (batch, head).
typedef void (*ScoreMod)(const void* closure, i64 head, i64 q0, i64 q1, i64 k0, i64 k1, float* tile, i64 ld);

// Hides the blocks of scores whose flag is 0.
struct BlockMask {
  Heads visible;      // bytes [batch, head, block of queries, block of keys]; its data may be null
  i64 stride;         // the last
  i64 queries, keys;  // of a block: multiples of 16
};

// out = softmax(score_mod(scale * q k') + mask) v. A row whose scores are all -inf gives zeros.
// Hidden keys may be skipped, so a NaN or an infinity in their k or v need not reach the result.
struct Attention {
  Element element;  // of q, k, v, out and their gradients
  i64 batch, heads, kv_heads, queries, keys, features;  // kv_heads divides heads
  Heads q, k, v, out;
  Heads logsumexp;  // fp32 [batch, head, query]; its data may be null in the forward
  Heads mask;       // additive [batch, head, query, key]; its data may be null
  i64 mask_key;     // the mask's last stride
  Element mask_element;
  i64 causal;  // if not 0, query i sees keys 0 to i
  double scale;
  double empty_logsumexp;  // of a row whose scores are all -inf
  // The backward takes neither other features for v, nor a block mask, nor a score_mod.
  i64 value_features;  // of v and out
  BlockMask blocks;
  ScoreMod score_mod;  // may be null
  const void* closure;
};

struct AttentionGradients {
  Heads out;      // read
  Heads q, k, v;  // written
};

extern "C" {
void npu_matmul(Context& ctx, const Matmul& problem);            // matmul.cpp
void npu_integer_matmul(Context& ctx, const IntegerMatmul& problem);  // integer_matmul.cpp
// Multiplies a few float rows by an int8 B of one batch with the CPU's integer dot instruction, if it has one and the
// rows are exact in fixed point. Otherwise it does nothing, and returns false.
bool npu_fixed_point_matmul(Context& ctx, const Matmul& problem);  // integer_matmul.cpp
void npu_grouped_matmul(Context& ctx, const GroupedMatmul& problem);  // grouped_matmul.cpp
void npu_convolution(Context& ctx, const Convolution& problem);  // convolution.cpp
void npu_attention(Context& ctx, const Attention& problem);      // attention.cpp
// `problem.out` and `problem.logsumexp` hold what the forward wrote.
void npu_attention_backward(Context& ctx, const Attention& problem, const AttentionGradients& gradients);
}

}  // namespace npu
#endif
