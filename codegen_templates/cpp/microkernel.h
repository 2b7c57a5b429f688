// What matmul, convolution and attention share: register-blocked products, and the copies that feed them.
#ifndef NPU_MICROKERNEL_H
#define NPU_MICROKERNEL_H

#define NPU_OUTLINE inline __attribute__((noinline))

namespace npu {
namespace {

typedef Vec<f32> Floats;

NPU_INLINE Floats operator+(Floats a, Floats b) { return {a.reg + b.reg}; }
NPU_INLINE Floats operator-(Floats a, Floats b) { return {a.reg - b.reg}; }
NPU_INLINE Floats operator*(Floats a, Floats b) { return {a.reg * b.reg}; }

constexpr int kStrip = 16;  // columns; a row of a strip is a cache line
constexpr int kStripVectors = kStrip / W;
constexpr int kPanelStrips = 4;
constexpr int kPanel = kPanelStrips * kStrip;

// Vector registers that hold sums. The others hold operands and, without FMA, a product.
#if defined(NPU_AVX512) || defined(NPU_NEON)
constexpr int kSums = 24;
#else
constexpr int kSums = W == 8 ? 12 : 8;
#endif

constexpr i64 least(i64 a, i64 b) { return a < b ? a : b; }
constexpr i64 most(i64 a, i64 b) { return a > b ? a : b; }
constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
constexpr i64 size_of(Element element) { return element == Element::kF32 ? 4 : 2; }

// The size, a multiple of `unit`, of the fewest near-equal parts of `total` that stay within about `limit`.
constexpr i64 even_part(i64 total, i64 limit, i64 unit) {
  return round_up(total <= limit ? total : ceil_div(total, ceil_div(total, limit)), unit);
}

// A fork and join costs about as much as this many multiply-adds.
constexpr i64 kWorkPerThread = 150000;

inline i64 threads_for(const Context& ctx, double work) {
  return work >= double(kWorkPerThread) * ctx.threads ? ctx.threads : most(1, i64(work) / kWorkPerThread);
}

constexpr int kTileRows = least(6, kSums / kStripVectors);
constexpr int tile_strips(int rows) { return least(kPanelStrips, kSums / (rows * kStripVectors)); }

// Operands of a product are 32-bit words: one fp32, or two bf16 that are neighbours along k.
struct SingleWords {
  static NPU_INLINE Floats accumulate(Floats a, Floats b, Floats sum) { return multiply_add(a, b, sum); }
};

#if defined(NPU_AVX512) && defined(__AVX512BF16__)
constexpr bool kHasPairs = true;
struct PairWords {
  static NPU_INLINE Floats accumulate(Floats a, Floats b, Floats sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.reg) : "v"(a.reg), "v"(b.reg));
    return sum;
  }
};
#else
constexpr bool kHasPairs = false;
typedef SingleWords PairWords;
#endif

// Word (row, k) is at data + row * row_bytes + k * k_bytes.
struct Left {
  const void* data;
  i64 row_bytes, k_bytes;
};

// The 16 words of (k, strip) are at data + k * k_bytes + strip * strip_bytes.
struct Right {
  const void* data;
  i64 k_bytes, strip_bytes;
};

// Memory that the next product needs, fetched while this one computes: `runs` ranges, `run_stride` bytes apart,
// each of which grows by `bytes_per_k` with the depth of this product. It is never dereferenced.
struct Lookahead {
  const void* data;
  i64 runs, run_stride, bytes_per_k;
};

struct Product {
  Left a;
  Right b;
  f32* c;
  i64 ldc, depth;
  bool add;  // to what c holds
};

NPU_INLINE const char* shifted(const void* data, i64 bytes) { return static_cast<const char*>(data) + bytes; }

// Sums start from zero and meet c at the end, so a long k that is cut into products is summed in blocks.
template <class Words, int Rows, int Strips>
void multiply_tile(const Product& p, const char* ahead, i64 ahead_step) {
  constexpr int kVectors = Strips * kStripVectors;
  Floats sums[Rows][kVectors];
  NPU_UNROLL for (int r = 0; r < Rows; ++r) {
    NPU_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
  }
  const Left a = p.a;
  const Right b = p.b;
  const char* a_at = shifted(a.data, 0);
  const char* b_at = shifted(b.data, 0);
  i64 left = p.depth;
  do {
    __builtin_prefetch(ahead, 0, 2);
    ahead += ahead_step;
    Floats columns[kVectors];
    NPU_UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = load(reinterpret_cast<const f32*>(b_at + v / kStripVectors * b.strip_bytes) + v % kStripVectors * W);
    }
    NPU_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats row = splat(simd::read<f32>(a_at + r * a.row_bytes));
      NPU_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Words::accumulate(row, columns[v], sums[r][v]);
    }
    a_at += a.k_bytes;
    b_at += b.k_bytes;
  } while (--left);
  f32* c = p.c;
  const i64 ldc = p.ldc;
  if (p.add) {
    NPU_UNROLL for (int r = 0; r < Rows; ++r) {
      NPU_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = sums[r][v] + load(c + r * ldc + v * W);
    }
  }
  NPU_UNROLL for (int r = 0; r < Rows; ++r) {
    NPU_UNROLL for (int v = 0; v < kVectors; ++v) store(c + r * ldc + v * W, sums[r][v]);
  }
}

typedef void (*TileKernel)(const Product&, const char*, i64);

template <class Words, int Rows, int Strips>
constexpr TileKernel kTile = multiply_tile<Words, least(Rows, kTileRows), least(Strips, tile_strips(least(Rows, kTileRows)))>;

template <class Words, int Rows>
constexpr TileKernel kTilesOfRows[] = {kTile<Words, Rows, 1>, kTile<Words, Rows, 2>, kTile<Words, Rows, 3>,
                                       kTile<Words, Rows, 4>};

// c[rows, strips * 16] = a b, for a depth of at least 1 and at most one panel of strips.
template <class Words = SingleWords>
NPU_OUTLINE void multiply(const Product& whole, i64 rows, i64 strips, const Lookahead& next = {}) {
  static constexpr const TileKernel* kernels[] = {kTilesOfRows<Words, 1>, kTilesOfRows<Words, 2>, kTilesOfRows<Words, 3>,
                                                  kTilesOfRows<Words, 4>, kTilesOfRows<Words, 5>, kTilesOfRows<Words, 6>};
  static constexpr int widths[] = {tile_strips(1), tile_strips(2), tile_strips(3),
                                   tile_strips(4), tile_strips(5), tile_strips(6)};
  i64 calls_per_run = 1, step = next.bytes_per_k;
  if (next.runs && step <= kPanel * 4) {
    const i64 calls = ceil_div(rows, kTileRows) * ceil_div(strips, tile_strips(kTileRows));
    calls_per_run = most(1, calls / next.runs);
    step = least(64, ceil_div(step, calls_per_run));
  }
  Product p = whole;
  for (i64 row = 0, run = 0, call = 0; row < rows;) {
    // The last two tiles share their rows, since a very short one can't hide the latency of its sums.
    const i64 left = rows - row, height = left <= kTileRows ? left : least(kTileRows, (left + 1) / 2);
    p.a.data = shifted(whole.a.data, row * whole.a.row_bytes);
    for (i64 strip = 0; strip < strips; strip += widths[height - 1]) {
      p.b.data = shifted(whole.b.data, strip * whole.b.strip_bytes);
      p.c = whole.c + row * whole.ldc + strip * kStrip;
      const TileKernel kernel = kernels[height - 1][strips - strip - 1];
      if (run < next.runs) kernel(p, shifted(next.data, run * next.run_stride + call * step * p.depth), step);
      else kernel(p, shifted(p.c, 0), 0);
      if (++call == calls_per_run) call = 0, ++run;
    }
    row += height;
  }
}

typedef simd::Reg<f32, 16> Quad;

// Lane i is the sum of the lanes of v[i].
NPU_INLINE Quad fold_four(const Floats (&v)[4]) {
  using namespace simd;
  const auto zip = [](Reg<f32> a, Reg<f32> b) __attribute__((always_inline)) {
    return shuffle<Zip<0, 4>, f32>(a, b) + shuffle<Zip<1, 4>, f32>(a, b);
  };
  Reg<f32> sums = zip(zip(v[0].reg, v[2].reg), zip(v[1].reg, v[3].reg));
  if constexpr (W > 8) sums += shuffle<Swap<8>, f32>(sums, sums);
  if constexpr (W > 4) sums += shuffle<Swap<4>, f32>(sums, sums);
  return pick<From<0>, f32>(sums, sums, UpTo<4>());
}

// c[r][n] = a[r] . b[n] for four rows of b, of which those past `columns` repeat the last.
template <class T, int Rows>
NPU_INLINE void dot_tile(const f32* a, i64 lda, const T* b, i64 ldb, i64 columns, i64 depth, f32* c, i64 ldc, bool add) {
  Floats sums[Rows][4];
  NPU_UNROLL for (int i = 0; i < Rows * 4; ++i) sums[i / 4][i % 4] = Floats{};
  const T* from[4];
  NPU_UNROLL for (int n = 0; n < 4; ++n) from[n] = b + least(n, columns - 1) * ldb;
  const auto step = [&](i64 k, auto... tail) __attribute__((always_inline)) {
    Floats rows[Rows];
    NPU_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = load(a + r * lda + k, tail...);
    NPU_UNROLL for (int n = 0; n < 4; ++n) {
      __builtin_prefetch(from[n] + k + 4 * ldb, 0, 2);
      const Floats column = load(from[n] + k, tail...);
      NPU_UNROLL for (int r = 0; r < Rows; ++r) sums[r][n] = multiply_add(rows[r], column, sums[r][n]);
    }
  };
  i64 k = 0;
  for (; k + W <= depth; k += W) step(k);
  if (k < depth) step(k, depth - k);
  NPU_UNROLL for (int r = 0; r < Rows; ++r) {
    const Quad total = fold_four(sums[r]);
    simd::write(c + r * ldc, add ? total + simd::read<Quad>(c + r * ldc) : total);
  }
}

// c[rows, columns] = a b', for operands that both run along k. It needs no copy of b, so it suits few rows.
// c is written up to the next multiple of four columns.
template <class T>
NPU_OUTLINE void multiply_rows(const f32* a, i64 lda, i64 rows, const T* b, i64 ldb, i64 columns, i64 depth, f32* c,
                               i64 ldc, bool add) {
  constexpr int kMostRows = kSums >= 16 ? 4 : kSums / 4;
  for (i64 n = 0; n < columns; n += 4) {
    const auto tile = [&](auto kernel, i64 r) __attribute__((always_inline)) {
      kernel(a + r * lda, lda, b + n * ldb, ldb, columns - n, depth, c + r * ldc + n, ldc, add);
    };
    i64 r = 0;
    for (; r + kMostRows <= rows; r += kMostRows) tile(dot_tile<T, kMostRows>, r);
    if (r + 2 <= rows) tile(dot_tile<T, 2>, r), r += 2;
    if (r < rows) tile(dot_tile<T, 1>, r);
  }
}

template <class T>
NPU_OUTLINE void stage_as(f32* to, i64 ld, const T* from, i64 row_stride, i64 column_stride, i64 rows, i64 columns) {
  const i64 padded = round_up(columns, kStrip);
  if (column_stride == 1 || columns == 1) {
    for (i64 r = 0; r < rows; ++r, to += ld, from += row_stride) {
      i64 c = 0;
      for (; c + W <= columns; c += W) store(to + c, load(from + c));
      for (; c < padded; c += W) store(to + c, c < columns ? load(from + c, columns - c) : Floats{});
    }
  } else if (row_stride == 1) {
    for (i64 c = 0; c < padded; c += W) {
      for (i64 r = 0; r < rows; r += W) {
        Floats square[W];
        load_transposed(from + c * column_stride + r, column_stride, least(W, columns - c), least(W, rows - r), square);
        NPU_UNROLL for (int i = 0; i < W; ++i) store(to + (r + i) * ld + c, square[i]);
      }
    }
  } else {
    for (i64 r = 0; r < rows; ++r) {
      for (i64 c = 0; c < padded; c += W) {
        T gathered[W] = {};
        for (i64 i = 0; i < least(W, columns - c); ++i) gathered[i] = from[r * row_stride + (c + i) * column_stride];
        store(to + r * ld + c, load(gathered));
      }
    }
  }
}

// Calls visit(pointer) with `data` as a pointer to its element type.
template <class Visit>
NPU_INLINE void with_element(Element element, const void* data, const Visit& visit) {
  if (element == Element::kF32) visit(static_cast<const f32*>(data));
  else if (element == Element::kBF16) visit(static_cast<const bf16*>(data));
  else visit(static_cast<const f16*>(data));
}

// Copies a strided matrix to fp32 rows that are zero-padded to whole strips. `to` needs room for a multiple of W rows.
inline void stage(f32* to, i64 ld, Element element, const void* from, i64 row_stride, i64 column_stride, i64 rows,
                  i64 columns) {
  with_element(element, from, [&](auto* typed) { stage_as(to, ld, typed, row_stride, column_stride, rows, columns); });
}

// Writes exactly `count` elements, but reads whole vectors.
template <class T>
NPU_INLINE void store_run(T* to, const f32* from, i64 count) {
  i64 i = 0;
  for (; i + W <= count; i += W) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i), count - i);
}

// Where the finished blocks of a [batch, m, n] result go.
struct Sink {
  Epilogue epilogue;
  const void* closure;
  i64 m, n;

  void operator()(i64 batch, i64 m0, i64 m1, i64 n0, i64 n1, const f32* tile, i64 ld) const {
    if (epilogue) return epilogue(closure, batch, m0, m1, n0, n1, tile, ld);
    const i64 columns = n1 - n0, stride = n;
    f32* to = static_cast<f32*>(const_cast<void*>(closure)) + (batch * m + m0) * n + n0;
    for (i64 row = m0; row < m1; ++row, to += stride, tile += ld) store_run(to, tile, columns);
  }
};

// How a [batch, m, n] result is cut into blocks, each of which one thread finishes.
struct Blocks {
  i64 rows, columns;  // of a full block
  i64 down = 1, across = 1, count;

  struct Block {
    i64 batch, m0, m1, n0, n1;
  };

  Blocks(i64 batch, i64 m, i64 n, i64 most_rows, i64 most_columns, i64 threads)
      : rows(m), columns(round_up(n, kStrip)), count(batch), m_(m), n_(n) {
    if (m <= most_rows && n <= most_columns && threads == 1) return;
    down = ceil_div(m, most_rows);
    across = ceil_div(n, most_columns);
    // A few blocks must divide evenly. Cutting the longer side leaves each thread the least to read.
    const i64 panels = ceil_div(n, kPanel);
    while (count = batch * down * across, count % threads && count < 8 * threads) {
      if (across < panels && (n >= m || m < 2 * kTileRows * (down + 1))) ++across;
      else if (m >= kTileRows * (down + 1)) ++down;
      else break;
    }
    rows = ceil_div(m, down);
    columns = least(columns, ceil_div(panels, across) * kPanel);
  }

  Block operator[](i64 index) const {
    if (down == 1 && across == 1) return {index, 0, m_, 0, n_};
    const i64 j = index % across, i = index / across % down, panels = ceil_div(n_, kPanel);
    return {index / across / down, m_ * i / down, m_ * (i + 1) / down, panels * j / across * kPanel,
            least(n_, panels * (j + 1) / across * kPanel)};
  }

 private:
  i64 m_, n_;
};

// The words [k0, k0 + depth) of the panel at column n0 of a packed matrix that is `words` deep.
inline Right packed_panel(const void* data, i64 words, i64 k0, i64 n0) {
  return {shifted(data, (n0 * words + k0 * kStrip) * 4), kStrip * 4, words * kStrip * 4};
}

inline Lookahead lookahead_of(const Right& packed) { return {packed.data, kPanelStrips, packed.strip_bytes, packed.k_bytes}; }

// The k and column of the product that follows (k0, n) in a block, or that opens the next block.
struct Position {
  i64 k, n;
};

inline Position following(const Blocks::Block& block, i64 k1, i64 k0, i64 n, i64 all_k, i64 all_n) {
  if (n + kPanel < block.n1) return {k0, n + kPanel};
  if (k1 < all_k) return {k1, block.n0};
  return {0, block.n1 < all_n ? block.n1 : 0};
}

// Products are at most this deep: the rows of a tile then stay in the L1 cache, and a panel in L2.
constexpr i64 kDepth = 384;

}  // namespace
}  // namespace npu
#endif
