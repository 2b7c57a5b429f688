// What matmul, convolution and attention share: register-blocked products, and the copies that feed them.
#ifndef NPU_MICROKERNEL_H
#define NPU_MICROKERNEL_H

#define NPU_IN_PLACE __attribute__((always_inline))  // for lambdas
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

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
constexpr i64 size_of(Element element) { return element == Element::kF32 ? 4 : element < Element::kI8 ? 2 : 1; }

// A row length of an odd number of strips, so that rows fall into different cache sets.
constexpr i64 spread_out(i64 words) { return round_up(words, kStrip) | kStrip; }

// The size, a multiple of `unit`, of the fewest near-equal parts of `total` that stay within about `limit`.
constexpr i64 even_part(i64 total, i64 limit, i64 unit) {
  return round_up(total <= limit ? total : ceil_div(total, ceil_div(total, limit)), unit);
}

// Handing a share to another thread, and fetching its results, costs about as much as this many multiply-adds.
constexpr i64 kWorkPerThread = 100000;

inline i64 threads_for(const Context& ctx, double work) {
  return work >= double(kWorkPerThread) * ctx.threads ? ctx.threads : most(1, i64(work) / kWorkPerThread);
}

constexpr i64 kFewRows = 12;  // up to which a product is bound by reading B
constexpr int kTileRows = least(6, kSums / kStripVectors);
constexpr int tile_strips(int rows) { return least(kPanelStrips, kSums / (rows * kStripVectors)); }

// A step of k is short on narrow vectors. Tall tiles there take several per iteration, or counting slows them.
constexpr int tile_steps(int rows) { return W < kStrip && 2 * rows > kTileRows ? 4 : 1; }

// Operands of a product are 32-bit words: one fp32, or two bf16 that are neighbours along k.
struct SingleWords {
  static constexpr bool kEveryWidth = true;
  static NPU_INLINE Floats accumulate(Floats a, Floats b, Floats sum) {
#ifdef NPU_AVX2
    // With no register to spare, g++ spills unless the order and the destination are fixed for it.
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum.reg) : "x"(a.reg), "x"(b.reg));
    return sum;
#else
    return multiply_add(a, b, sum);
#endif
  }
};

#if defined(NPU_AVX512) && defined(__AVX512BF16__)
constexpr bool kHasPairs = true;
struct PairWords {
  static constexpr bool kEveryWidth = false;  // each width of tile adds to the build time
  static NPU_INLINE Floats accumulate(Floats a, Floats b, Floats sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.reg) : "v"(a.reg), "v"(b.reg));
    return sum;
  }
};
#else
constexpr bool kHasPairs = false;
typedef SingleWords PairWords;
#endif

// Word (row, k) is at data + row * row_bytes + k * k_bytes. One of the two strides is 4.
struct Left {
  const void* data;
  i64 row_bytes, k_bytes;
};

// The 16 words of (k, strip) are at data + k * k_bytes + strip * strip_bytes.
struct Right {
  const void* data;
  i64 k_bytes, strip_bytes;
};

struct Product {
  Left a;
  Right b;
  f32* c;
  i64 ldc, depth;
  bool add;  // to what c holds
};

NPU_INLINE const char* shifted(const void* data, i64 bytes) { return static_cast<const char*>(data) + bytes; }

// Memory that will be needed soon. Tiles prefetch it range by range, a step per iteration, which spreads the requests
// thinly over the arithmetic. It is never dereferenced.
class Lookahead {
 public:
  void clear() { count_ = current_ = bytes_ = 0; }

  void add(const void* data, i64 bytes, i64 own_step = 0) {
    if (count_ == kMostRanges) return;
    ranges_[count_++] = {shifted(data, 0), shifted(data, bytes), own_step};
    bytes_ += bytes;
  }

  // Rows that lie apart are fetched as columns of cache lines, a row per iteration.
  NPU_OUTLINE void add_rows(const void* data, i64 rows, i64 stride, i64 bytes) {
    for (i64 line = 0; line < bytes && stride > 0; line += 64) add(shifted(data, line), rows * stride, stride);
  }

  // Sets the step so that all is fetched by the end of a product of this size, if a line per iteration can do so.
  NPU_OUTLINE void pace(i64 rows, i64 columns, i64 depth) {
    const i64 tiles = ceil_div(rows, kTileRows) * ceil_div(columns, tile_strips(kTileRows) * kStrip);
    // Each range starts with a tile of its own.
    step_ = least(64, ceil_div(bytes_, most(1, tiles - count_ + 1) * ceil_div(depth, tile_steps(kTileRows))));
  }

  struct Cursor {
    const char* at;
    i64 step;
  };

  Cursor take(i64 iterations) {
    if (current_ == count_) return {reinterpret_cast<const char*>(this), 0};
    Range& range = ranges_[current_];
    const Cursor cursor{range.at, range.own_step ? range.own_step : step_};
    range.at += cursor.step * iterations;
    current_ += range.at >= range.end;
    return cursor;
  }

 private:
  static constexpr int kMostRanges = 12;
  struct Range {
    const char *at, *end;
    i64 own_step;
  } ranges_[kMostRanges];
  i64 count_ = 0, current_ = 0, bytes_ = 0, step_ = 0;
};

// Hides where a pointer came from. g++ would otherwise give each row its own offset, and run out of registers.
NPU_INLINE const char* advanced(const char* pointer, i64 bytes) {
  pointer += bytes;
  asm("" : "+r"(pointer));
  return pointer;
}

// Sums start from zero and meet c at the end, so a long k that is cut into products is summed in blocks.
template <class Words, int Rows, int Strips>
void multiply_tile(const Product& p, Lookahead::Cursor ahead) {
  constexpr int kVectors = Strips * kStripVectors;
  Floats sums[Rows][kVectors];
  NPU_UNROLL for (int r = 0; r < Rows; ++r) {
    NPU_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
  }
  const i64 row_bytes = p.a.row_bytes, k_bytes = p.a.k_bytes;
  const Right b = p.b;
  const char* a_at[] = {shifted(p.a.data, 0), shifted(p.a.data, 2 * row_bytes), shifted(p.a.data, 4 * row_bytes)};
  const char* b_at[] = {shifted(b.data, 0), shifted(b.data, 2 * b.strip_bytes)};
  const auto step = [&](const auto& word_of_row) NPU_IN_PLACE {
    Floats columns[kVectors];
    NPU_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int strip = v / kStripVectors;
      const char* at = b_at[strip / 2] + strip % 2 * b.strip_bytes;
      columns[v] = load(reinterpret_cast<const f32*>(at) + v % kStripVectors * W);
    }
    NPU_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats row = splat(simd::read<f32>(word_of_row(r)));
      NPU_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Words::accumulate(row, columns[v], sums[r][v]);
    }
    NPU_UNROLL for (int strip = 0; strip < Strips; strip += 2) b_at[strip / 2] = advanced(b_at[strip / 2], b.k_bytes);
  };
  const auto prefetch = [&]() NPU_IN_PLACE {
    __builtin_prefetch(ahead.at, 0, 2);
    ahead.at += ahead.step;
  };
  constexpr int kSteps = tile_steps(Rows);
  i64 left = p.depth;
  if constexpr (kSteps > 1) {
    if (k_bytes == 4) {
      for (; left >= kSteps; left -= kSteps) {
        prefetch();
        NPU_UNROLL for (int k = 0; k < kSteps; ++k) {
          step([&](int r) NPU_IN_PLACE { return a_at[r / 2] + r % 2 * row_bytes + 4 * k; });
        }
        NPU_UNROLL for (int r = 0; r < Rows; r += 2) a_at[r / 2] = advanced(a_at[r / 2], 4 * kSteps);
      }
    } else {
      for (; left >= kSteps; left -= kSteps) {
        prefetch();
        NPU_UNROLL for (int k = 0; k < kSteps; ++k) {
          step([&](int r) NPU_IN_PLACE { return a_at[0] + 4 * r; });
          a_at[0] = advanced(a_at[0], k_bytes);
        }
      }
      a_at[1] = a_at[0] + 8, a_at[2] = a_at[0] + 16;
    }
  }
  for (; left > 0; --left) {
    prefetch();
    step([&](int r) NPU_IN_PLACE { return a_at[r / 2] + r % 2 * row_bytes; });
    NPU_UNROLL for (int r = 0; r < Rows; r += 2) a_at[r / 2] = advanced(a_at[r / 2], k_bytes);
  }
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

struct Tile {
  void (*multiply)(const Product&, Lookahead::Cursor);
  int strips, steps;
};

// The widest tile of this height that has at most `Strips` strips.
template <class Words, int Rows, int Strips>
constexpr Tile widest_tile() {
  constexpr int strips = Words::kEveryWidth || Strips == kPanelStrips ? least(Strips, tile_strips(Rows)) : 1;
  return {multiply_tile<Words, Rows, strips>, strips, tile_steps(Rows)};
}

template <class Words, int... I>
NPU_INLINE const Tile& tile_for(i64 rows, i64 strips, simd::Indices<I...>) {
  static constexpr Tile tiles[] = {widest_tile<Words, I / kPanelStrips + 1, I % kPanelStrips + 1>()...};
  return tiles[(rows - 1) * kPanelStrips + strips - 1];
}

// c[rows, strips * 16] = a b, for at most one panel of strips.
template <class Words = SingleWords>
NPU_OUTLINE void multiply(const Product& whole, i64 rows, i64 strips, Lookahead* next = nullptr) {
  Product p = whole;
  for (i64 row = 0; row < rows;) {
    // The last two tiles share their rows, since a very short one can't hide the latency of its sums.
    const i64 left = rows - row, height = left <= kTileRows ? left : least(kTileRows, (left + 1) / 2);
    p.a.data = shifted(whole.a.data, row * whole.a.row_bytes);
    for (i64 strip = 0; strip < strips;) {
      p.b.data = shifted(whole.b.data, strip * whole.b.strip_bytes);
      p.c = whole.c + row * whole.ldc + strip * kStrip;
      const Tile& tile = tile_for<Words>(height, strips - strip, simd::UpTo<kTileRows * kPanelStrips>());
      const i64 iterations = tile.steps == 1 ? p.depth : p.depth / tile_steps(kTileRows);
      tile.multiply(p, next ? next->take(iterations) : Lookahead::Cursor{shifted(p.c, 0), 0});
      strip += tile.strips;
    }
    row += height;
  }
}

typedef simd::Reg<f32, 16> Quad;

// Lane i is the sum of the lanes of v[i].
NPU_INLINE Quad fold_four(const Floats (&v)[4]) {
  using namespace simd;
  const auto zip = [](Reg<f32> a, Reg<f32> b) NPU_IN_PLACE {
    return shuffle<Zip<0, 4>, f32>(a, b) + shuffle<Zip<1, 4>, f32>(a, b);
  };
  Reg<f32> sums = zip(zip(v[0].reg, v[2].reg), zip(v[1].reg, v[3].reg));
  if constexpr (W > 8) sums += shuffle<Swap<8>, f32>(sums, sums);
  if constexpr (W > 4) sums += shuffle<Swap<4>, f32>(sums, sums);
  return pick<From<0>, f32>(sums, sums, UpTo<4>());
}

// Takes the lines of a matrix, of `bytes` each and `stride` bytes apart, four at a time. Those of a large one lie a
// quarter of it apart, since memory delivers four long streams faster than one. Any past the last repeat it.
class Quartet {
 public:
  Quartet(i64 lines, i64 stride, i64 bytes)
      : lines_(lines), count_(ceil_div(lines, 4)), gap_(bytes >= 256 && lines * bytes >= 16384 ? count_ : 1) {
    const bool is_long = bytes >= kAhead && stride == bytes;
    lead_ = is_long ? 0 : gap_ == 1 ? 4 : ceil_div(kAhead, most(1, bytes));
    near_ = is_long ? kAhead : lead_ * stride;
    far_ = near_ + (gap_ == 1 ? 0 : (lines - count_) * stride);
  }

  bool has_more() const { return index_ < count_; }
  void advance() { ++index_; }
  i64 operator[](int i) const { return least(gap_ == 1 ? 4 * index_ + i : index_ + i * gap_, lines_ - 1); }
  // How many bytes further on to prefetch. After the end of a quarter comes the same one of the lines that follow.
  i64 ahead() const { return index_ + lead_ < count_ ? near_ : far_; }

  // Writes or adds a number for each line. Neighbours are written as four.
  template <class Four, class T>
  NPU_INLINE void deliver(T* to, Four totals, bool add) const {
    if (gap_ == 1) return simd::write(to + 4 * index_, add ? totals + simd::read<Four>(to + 4 * index_) : totals);
    NPU_UNROLL for (int i = 0; i < 4; ++i) {
      const i64 line = index_ + i * gap_;
      if (line < lines_) to[line] = add ? to[line] + totals[i] : totals[i];
    }
  }

 private:
  static constexpr i64 kAhead = 3072;
  i64 lines_, count_, gap_, lead_, near_, far_, index_ = 0;
};

// c[r][n] = a[r] . b[n] for four lines of b.
template <class Words, class T, int Rows>
NPU_INLINE void dot_tile(const f32* a, i64 lda, const T* b, i64 ldb, const Quartet& lines, i64 depth, f32* c, i64 ldc,
                         bool add) {
  Floats sums[Rows][4];
  NPU_UNROLL for (int i = 0; i < Rows * 4; ++i) sums[i / 4][i % 4] = Floats{};
  const T* from[4];
  NPU_UNROLL for (int n = 0; n < 4; ++n) from[n] = b + lines[n] * ldb;
  const i64 ahead = lines.ahead();
  const auto step = [&](i64 k, auto... tail) NPU_IN_PLACE {
    Floats rows[Rows];
    NPU_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = load(a + r * lda + k, tail...);
    NPU_UNROLL for (int n = 0; n < 4; ++n) {
      const Floats column = load(from[n] + k, tail...);
      NPU_UNROLL for (int r = 0; r < Rows; ++r) sums[r][n] = Words::accumulate(rows[r], column, sums[r][n]);
    }
  };
  constexpr i64 kLine = 64 / sizeof(T);
  i64 k = 0;
  for (; k + kLine <= depth; k += kLine) {
    NPU_UNROLL for (int n = 0; n < 4; ++n) __builtin_prefetch(shifted(from[n] + k, ahead), 0, 2);
    NPU_UNROLL for (int i = 0; i < kLine; i += W) step(k + i);
  }
  for (; k < depth; k += W) step(k, least(W, depth - k));
  NPU_UNROLL for (int r = 0; r < Rows; ++r) lines.deliver(c + r * ldc, fold_four(sums[r]), add);
}

// c[rows, columns] = a b', for operands that both run along k. It needs no copy of b, so it suits few rows.
// c may be written up to the next multiple of four columns.
template <class Words = SingleWords, class T>
NPU_OUTLINE void multiply_rows(const f32* a, i64 lda, i64 rows, const T* b, i64 ldb, i64 columns, i64 depth, f32* c,
                               i64 ldc, bool add) {
  constexpr int kMostRows = sizeof(T) == 4 ? least(4, kSums / 4) : 2;
  for (Quartet lines(columns, ldb * sizeof(T), depth * sizeof(T)); lines.has_more(); lines.advance()) {
    const auto tile = [&](auto kernel, i64 r) NPU_IN_PLACE {
      kernel(a + r * lda, lda, b, ldb, lines, depth, c + r * ldc, ldc, add);
    };
    i64 r = 0;
    for (; r + kMostRows <= rows; r += kMostRows) tile(dot_tile<Words, T, kMostRows>, r);
    if (kMostRows > 2 && r + 2 <= rows) tile(dot_tile<Words, T, 2>, r), r += 2;
    if (r < rows) tile(dot_tile<Words, T, 1>, r);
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
  const Touched* touched;

  // Adds what the delivery of these whole rows will touch.
  void announce(Lookahead& next, i64 batch, i64 m0, i64 m1) const {
    const auto add = [&](const void* data, i64 size) {
      next.add(shifted(data, (batch * m + m0) * n * size), (m1 - m0) * n * size);
    };
    if (!epilogue) return add(closure, 4);
    for (int i = 0; i < 2; ++i) {
      if (touched[i].data) add(touched[i].data, touched[i].element_bytes);
    }
  }

  void operator()(i64 batch, i64 m0, i64 m1, i64 n0, i64 n1, const f32* tile, i64 ld) const {
    if (epilogue) return epilogue(closure, batch, m0, m1, n0, n1, tile, ld);
    const i64 columns = n1 - n0, stride = n;
    f32* to = static_cast<f32*>(const_cast<void*>(closure)) + (batch * m + m0) * n + n0;
    for (i64 row = m0; row < m1; ++row, to += stride, tile += ld) store_run(to, tile, columns);
  }
};

// How a [batch, m, n] result is cut into blocks, each of which one thread finishes. Columns are cut at multiples
// of `unit`: a narrow one lets a single row divide among many threads.
struct Blocks {
  i64 rows, columns;  // of a full block
  i64 down = 1, across = 1, count;

  struct Block {
    i64 batch, m0, m1, n0, n1;
  };

  Blocks(i64 batch, i64 m, i64 n, i64 most_rows, i64 most_columns, i64 threads, i64 unit = kPanel)
      : rows(m), columns(round_up(n, kStrip)), count(batch), m_(m), n_(n), unit_(unit) {
    if (m <= most_rows && n <= most_columns && threads == 1) return;
    down = ceil_div(m, most_rows);
    across = ceil_div(n, most_columns);
    // A few blocks must divide evenly. Cutting the longer side leaves each thread the least to read, but blocks of
    // whole rows stay whole.
    const i64 panels = ceil_div(n, unit);
    const bool cut_across = n >= m && (across > 1 || down == 1);
    while (count = batch * down * across, count % threads && count < 12 * threads) {
      if (across < panels && (cut_across || m < 2 * kTileRows * (down + 1))) ++across;
      else if (m >= kTileRows * (down + 1)) ++down;
      else break;
    }
    rows = ceil_div(m, down);
    columns = least(columns, ceil_div(panels, across) * unit);
  }

  Block operator[](i64 index) const {
    if (down == 1 && across == 1) return {index, 0, m_, 0, n_};
    const i64 j = index % across, i = index / across % down, panels = ceil_div(n_, unit_);
    return {index / across / down, m_ * i / down, m_ * (i + 1) / down, panels * j / across * unit_,
            least(n_, panels * (j + 1) / across * unit_)};
  }

 private:
  i64 m_, n_, unit_;
};

// The columns of a block that streams B, each of this many bytes: enough to hide the cost of starting one, and few
// enough for threads to finish together.
constexpr i64 streamed_columns(i64 bytes) { return least(512, round_up(ceil_div(65536, most(1, bytes)), kPanel)); }

// The panel from row k0 and column n0 on of a packed matrix that is `words` deep, each of `size` bytes.
inline Right packed_panel(const void* data, i64 words, i64 k0, i64 n0, i64 size = 4) {
  const i64 rows = packed_rows(words);
  return {shifted(data, (n0 * rows + k0 * kStrip) * size), kStrip * size, rows * kStrip * size};
}

inline void add_panel(Lookahead& next, const Right& packed, i64 words) {
  for (i64 strip = 0; strip < kPanelStrips; ++strip) {
    next.add(shifted(packed.data, strip * packed.strip_bytes), words * packed.k_bytes);
  }
}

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
constexpr i64 kDepth = W == kStrip ? 768 : 384;

// A B of at most this many elements stays in the L2 cache. Blocks then take a few whole rows, and what needs
// prefetching is the rows before and after the product.
constexpr i64 kResident = 131072;
constexpr i64 resident_rows(i64 n) { return n <= 128 ? 48 : 24; }

}  // namespace
}  // namespace npu
#endif
