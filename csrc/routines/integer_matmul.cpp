// Matmul of 8-bit integers into int32, as dot products along k. VNNI and Arm's sdot serve where the CPU has them.
#if defined(NPU_NEON) && defined(__linux__)
extern "C" unsigned long getauxval(unsigned long) noexcept;
#endif

namespace npu {
namespace {

typedef simd::Reg<i32> Quartets;  // of bytes, or their sums
constexpr i64 kStep = 4 * W;      // bytes

// Each way to multiply adds to a lane of `sums` the products of its four bytes in a and b. Those of b are signed.
struct ByHalves {
  static constexpr Element kLeft = Element::kI8;
  static constexpr int kRows = 2;

  static NPU_INLINE Quartets accumulate(Quartets a, Quartets b, Quartets sums) {
    typedef simd::Reg<i16> Halves;
    const auto even = [](Quartets x) NPU_IN_PLACE { return (Halves)((simd::Reg<u16>)x << 8) >> 8; };
    Halves left[] = {even(a), (Halves)a >> 8}, right[] = {even(b), (Halves)b >> 8};
    NPU_UNROLL for (int i = 0; i < 2; ++i) {
#ifdef NPU_AVX
      Quartets pairs;
      asm("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(left[i]), "v"(right[i]));
      sums += pairs;
#else
      const Quartets products = (Quartets)(left[i] * right[i]);
      sums += ((Quartets)((simd::Reg<u32>)products << 16) >> 16) + (products >> 16);
#endif
    }
    return sums;
  }
};

#if defined(NPU_AVX512)
struct ByInstruction {
  static constexpr Element kLeft = Element::kU8;
  static constexpr int kRows = 5;

  static bool is_present() {
    u32 leaf = 7, b, features = 0, d;
    asm("cpuid" : "+a"(leaf), "=b"(b), "+c"(features), "=d"(d));
    return features >> 11 & 1;  // AVX512_VNNI
  }
  static NPU_INLINE Quartets accumulate(Quartets a, Quartets b, Quartets sums) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};
#elif defined(NPU_NEON) && defined(__ARM_FEATURE_DOTPROD)
struct ByInstruction {
  static constexpr Element kLeft = Element::kI8;
  static constexpr int kRows = 5;

  static bool is_present() { return true; }
  static NPU_INLINE Quartets accumulate(Quartets a, Quartets b, Quartets sums) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
};
#elif defined(NPU_NEON) && defined(__linux__)
// Assemblers share no way to allow sdot in one place, so it is encoded by hand, from the numbers of its registers.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lnumber_v\\n, \\n\n.endr");

struct ByInstruction {
  static constexpr Element kLeft = Element::kI8;
  static constexpr int kRows = 5;

  static bool is_present() { return getauxval(16) >> 20 & 1; }  // HWCAP_ASIMDDP in AT_HWCAP
  static NPU_INLINE Quartets accumulate(Quartets a, Quartets b, Quartets sums) {
    asm(".inst 0x4e809400 | .Lnumber_%0 | (.Lnumber_%1 << 5) | (.Lnumber_%2 << 16)" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
};
#else
struct ByInstruction : ByHalves {
  static bool is_present() { return false; }
};
#endif

typedef simd::Reg<i32, 16> FourSums;

// Lane i is the sum of the lanes of v[i].
NPU_INLINE FourSums fold_sums(const Quartets (&v)[4]) {
  using namespace simd;
  const auto zip = [](Quartets a, Quartets b) NPU_IN_PLACE {
    return shuffle<Zip<0, 4>, i32>(a, b) + shuffle<Zip<1, 4>, i32>(a, b);
  };
  Quartets sums = zip(zip(v[0], v[2]), zip(v[1], v[3]));
  if constexpr (W > 8) sums += shuffle<Swap<8>, i32>(sums, sums);
  if constexpr (W > 4) sums += shuffle<Swap<4>, i32>(sums, sums);
  return pick<From<0>, i32>(sums, sums, UpTo<4>());
}

// Four columns of B that run along k. `tails` has what follows their whole vectors, padded with zeros.
struct Lines {
  const char* at[4];
  Quartets tails[4];
  const Quartet& which;
};

template <class Dot, int Rows>
NPU_OUTLINE void dot_rows(const char* a, i64 lda, const Lines& b, i64 k, i32* c, i64 ldc) {
  Quartets sums[Rows][4];
  NPU_UNROLL for (int i = 0; i < Rows * 4; ++i) sums[i / 4][i % 4] = Quartets{};
  const auto step = [&](i64 at, const Quartets (&columns)[4]) NPU_IN_PLACE {
    NPU_UNROLL for (int r = 0; r < Rows; ++r) {
      const Quartets row = simd::read<Quartets>(a + r * lda + at);
      NPU_UNROLL for (int n = 0; n < 4; ++n) sums[r][n] = Dot::accumulate(row, columns[n], sums[r][n]);
    }
  };
  const i64 whole = k / kStep * kStep, ahead = b.which.ahead();
  for (i64 at = 0; at < whole; at += kStep) {
    Quartets columns[4];
    NPU_UNROLL for (int n = 0; n < 4; ++n) {
      __builtin_prefetch(b.at[n] + at + ahead, 0, 2);
      columns[n] = simd::read<Quartets>(b.at[n] + at);
    }
    step(at, columns);
  }
  if (whole < k) step(whole, b.tails);
  NPU_UNROLL for (int r = 0; r < Rows; ++r) b.which.deliver(c + r * ldc, fold_sums(sums[r]), false);
}

// Copies [k, columns] to lines along k.
NPU_OUTLINE void stage_lines(char* to, i64 ld, const u8* from, i64 k_stride, i64 n_stride, i64 k, i64 columns) {
  const i64 fast_k = k / kStep * kStep, fast_columns = n_stride == 1 ? columns / W * W : 0;
  for (i64 at = 0; at < fast_k; at += kStep) {
    for (i64 n = 0; n < fast_columns; n += W) {
      Quartets square[W];
      const u8* row = from + at * k_stride + n;
      NPU_UNROLL for (int i = 0; i < W; ++i) {
        square[i] = Quartets{};
        NPU_UNROLL for (int byte = 0; byte < 4; ++byte, row += k_stride) square[i] |= load(row).reg << 8 * byte;
      }
      simd::transpose(square);
      NPU_UNROLL for (int i = 0; i < W; ++i) simd::write(to + (n + i) * ld + at, square[i]);
    }
  }
  for (i64 n = 0; n < columns; ++n) {
    for (i64 at = n < fast_columns ? fast_k : 0; at < k; ++at) to[n * ld + at] = from[at * k_stride + n * n_stride];
  }
}

// An A of the other signedness is moved by 128, by flipping each top bit. So is an added row of zeros, whose products
// are then taken from those of each row.
template <class Dot>
class IntegerMultiplication {
 public:
  // A block has whole groups of `together` rows.
  IntegerMultiplication(Context& ctx, const IntegerMatmul& p, i64 together = 1)
      : ctx_(ctx), p_(p), flips_(p.element != Dot::kLeft), lda_(round_up(p.k, 64) | 64), together_(together) {}

  void run() const {
    const i64 threads = threads_for(ctx_, double(p_.batch) * (p_.m + 16) * p_.n * p_.k / 4);
    const i64 most_rows = least(256, most(16, kResident * 2 / lda_));
    const i64 most_columns = p_.m <= 16 ? streamed_columns(p_.k) : 256, unit = p_.b_k == 1 ? kStrip : kPanel;
    const Blocks blocks(p_.batch, p_.m / together_, p_.n, most_rows / together_, most_columns, threads, unit);
    share_tasks(ctx_, blocks.count, threads, [&](Tasks tasks) { run_share(blocks, tasks); });
  }

 private:
  Context& ctx_;
  const IntegerMatmul& p_;
  const bool flips_;
  const i64 lda_, together_;

  void run_share(const Blocks& blocks, Tasks tasks) const {
    const i64 ld = spread_out(blocks.columns), most_rows = blocks.rows * together_ + 1;
    const i64 c_bytes = most_rows * ld * 4, a_bytes = most_rows * lda_, step = p_.b_k == 1 ? blocks.columns : kPanel;
    Scratch scratch(ctx_, c_bytes + a_bytes + (p_.b_k == 1 ? 0 : kPanel * lda_));
    if (!scratch.data) return;
    i32* const c = reinterpret_cast<i32*>(scratch.data);
    char *const a = scratch.data + c_bytes, *const panel = a + a_bytes;
    for (i64 index, staged = -1; (index = tasks.next()) >= 0;) {
      Blocks::Block block = blocks[index];
      block.m0 *= together_, block.m1 *= together_;
      const i64 rows = block.m1 - block.m0;
      if (index / blocks.across != staged) stage_rows(a, block), staged = index / blocks.across;
      for (i64 n = block.n0; n < block.n1; n += step) {
        const char* b = shifted(p_.b, block.batch * p_.b_batch + n * p_.b_n);
        const i64 columns = least(step, block.n1 - n);
        const bool in_place = p_.b_k == 1;
        if (!in_place) stage_lines(panel, lda_, reinterpret_cast<const u8*>(b), p_.b_k, p_.b_n, p_.k, columns);
        multiply_lines(a, rows + flips_, in_place ? b : panel, in_place ? p_.b_n : lda_, columns, c + n - block.n0, ld);
      }
      for (i64 r = 0; flips_ && r < rows; ++r) {
        for (i64 n = 0; n < block.n1 - block.n0; n += W) {
          simd::write(c + r * ld + n, load(c + r * ld + n).reg - load(c + rows * ld + n).reg);
        }
      }
      const Sink sink{p_.epilogue, p_.closure, p_.m, p_.n, p_.touched};
      sink(block.batch, block.m0, block.m1, block.n0, block.n1, reinterpret_cast<const f32*>(c), ld);
    }
  }

  void stage_rows(char* to, const Blocks::Block& block) const {
    const i32 flip = flips_ ? 0x80808080 : 0;
    for (i64 m = block.m0; m < block.m1; ++m, to += lda_) {
      const char* from = shifted(p_.a, block.batch * p_.a_batch + m * p_.a_m);
      i64 k = 0;
      for (; p_.a_k == 1 && k + kStep <= p_.k; k += kStep) simd::write(to + k, simd::read<Quartets>(from + k) ^ flip);
      for (; k < p_.k; ++k) to[k] = from[k * p_.a_k] ^ flip;
    }
    __builtin_memset(to, 0x80, lda_);
  }

  void multiply_lines(const char* a, i64 rows, const char* b, i64 ldb, i64 columns, i32* c, i64 ldc) const {
    const i64 tail = p_.k % kStep;
    Quartet which(columns, ldb, p_.k);
    for (Lines lines{{}, {}, which}; which.has_more(); which.advance()) {
      for (int i = 0; i < 4; ++i) {
        lines.at[i] = b + which[i] * ldb;
        if (tail) __builtin_memcpy(&lines.tails[i], lines.at[i] + p_.k - tail, tail);
      }
      i64 r = 0;
      const auto tile = [&](auto kernel, i64 height) NPU_IN_PLACE {
        for (; r + height <= rows; r += height) kernel(a + r * lda_, lda_, lines, p_.k, c + r * ldc, ldc);
      };
      tile(dot_rows<Dot, Dot::kRows>, Dot::kRows), tile(dot_rows<Dot, 2>, 2), tile(dot_rows<Dot, 1>, 1);
    }
  }
};

inline bool has_instruction() {
  // Asking is slow in a virtual machine. Threads that race here store the same answer.
  static int known = -1;
  int is_present = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (is_present < 0) __atomic_store_n(&known, is_present = ByInstruction::is_present(), __ATOMIC_RELAXED);
  return is_present;
}

constexpr int kDigits = 4;

// Writes a row as integers of 31 bits, each signed byte of which goes to a row of its own. Returns what 1 then stands
// for, or 0 if some element would change.
template <class T>
f32 to_digits(const T* row, i64 k, i8* digits, i64 ld) {
  Floats peak{};
  for (i64 at = 0; at < k; at += W) peak = op_maximum(peak, op_abs(load(row + at, least(W, k - at))));
  const i32 exponent = op_bitcast<i32>(fold_maximum(peak)) >> 23 & 255;
  if (exponent < 32 || exponent == 255) return 0;
  const f32 unit = op_bitcast<f32>((exponent - 29) << 23), steps = 1 / unit;
  for (i64 at = 0; at < k; at += W) {
    const Floats given = load(row + at, least(W, k - at));
    const Vec<i32> whole = op_cast<i32>(given * splat(steps));
    if (any(op_ne(op_cast<f32>(whole) * splat(unit), given))) return 0;
    const Quartets bytes = (whole.reg + 0x808080) ^ 0x808080;
    NPU_UNROLL for (int d = 0; d < kDigits; ++d) store(digits + d * ld + at, Vec<i32>{bytes >> 8 * d});
  }
  return unit;
}

struct FixedPoint {
  Sink sink;
  f32 units[kFewRows];

  // An `Epilogue` that joins the products of each row's digits, in the place of the first.
  static void join(const void* closure, i64, i64 m0, i64 m1, i64 n0, i64 n1, const f32* tile, i64 ld) {
    const FixedPoint& self = *static_cast<const FixedPoint*>(closure);
    for (i64 m = m0; m < m1; m += kDigits) {
      for (f32 *at = const_cast<f32*>(tile) + (m - m0) * ld, *end = at + n1 - n0; at < end; at += W) {
        Floats sum{};
        for (int digit = kDigits; digit--;) {
          sum = multiply_add(sum, splat(256.f), op_cast<f32>(load(reinterpret_cast<const i32*>(at + digit * ld))));
        }
        store(at, sum * splat(self.units[m / kDigits]));
      }
    }
    self.sink(0, m0 / kDigits, m1 / kDigits, n0, n1, tile, kDigits * ld);
  }
};

}  // namespace

void npu_integer_matmul(Context& ctx, const IntegerMatmul& p) {
  if (p.batch == 0 || p.m == 0 || p.n == 0) return;
  if (has_instruction()) IntegerMultiplication<ByInstruction>(ctx, p).run();
  else IntegerMultiplication<ByHalves>(ctx, p).run();
}

bool npu_fixed_point_matmul(Context& ctx, const Matmul& p) {
  // The digits of fp32 would seldom fit, and those of more of k could overflow their sum.
  if (!has_instruction() || p.element == Element::kF32 || p.m > kFewRows || p.a_k != 1 || p.k > 65536) return false;
  const i64 ld = round_up(p.k, 64);
  Scratch scratch(ctx, p.m * kDigits * ld);
  if (!scratch.data) return true;
  FixedPoint fixed{{p.epilogue, p.closure, p.m, p.n, p.touched}};
  for (i64 m = 0; m < p.m; ++m) {
    i8* const digits = reinterpret_cast<i8*>(scratch.data) + m * kDigits * ld;
    with_element(p.element, p.a, [&](auto* a) { fixed.units[m] = to_digits(a + m * p.a_m, p.k, digits, ld); });
    if (fixed.units[m] == 0) return false;
  }
  const IntegerMatmul whole{Element::kI8, 1, p.m * kDigits, p.n, p.k, scratch.data, 0, ld, 1,
                            p.b, 0, p.b_k, p.b_n, 0, FixedPoint::join, &fixed};
  IntegerMultiplication<ByInstruction>(ctx, whole, kDigits).run();
  return true;
}

}  // namespace npu
