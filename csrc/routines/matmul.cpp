// Batched matmul. The layouts and the number of rows choose how each operand reaches the microkernel.
namespace npu {
namespace {

typedef simd::Reg<u32> WordVector;

// Copies bf16 [depth, columns] to words [ceil(depth / 2), columns], zero-padded to whole strips.
NPU_OUTLINE void stage_pairs(f32* to, i64 ld, const bf16* from, i64 k_stride, i64 column_stride, i64 depth,
                             i64 columns) {
  i64 k = 0;
  if (k_stride == 1 && column_stride % 2 == 0) {
    stage_as(to, ld, reinterpret_cast<const f32*>(from), 1, column_stride / 2, depth / 2, columns);
    k = depth / 2 * 2;
  }
  const auto interleave = [&](f32* at, const bf16* even, const bf16* odd) NPU_IN_PLACE {
    simd::write(at, WordVector(load(even).reg) >> 16 | WordVector(load(odd).reg));
  };
  for (; k < depth; k += 2) {
    const bf16* row = from + k * k_stride;
    i64 c = 0;
    if (column_stride == 1 && k + 1 < depth) {
      for (; c + W <= columns; c += W) interleave(to + k / 2 * ld + c, row + c, row + k_stride + c);
    }
    for (; c < columns; ++c) {
      const u32 odd = k + 1 < depth ? row[k_stride + c * column_stride].bits : 0;
      simd::write(to + k / 2 * ld + c, odd << 16 | row[c * column_stride].bits);
    }
    if (c % kStrip) __builtin_memset(to + k / 2 * ld + c, 0, (kStrip - c % kStrip) * 4);
  }
}

// Widens the strips of a packed bf16 panel to fp32 rows, for CPUs that can't multiply pairs.
inline void split_pairs(f32* to, const Right& from, i64 words, i64 strips) {
  for (i64 k = 0; k < words; ++k, to += 2 * kPanel) {
    for (i64 c = 0; c < strips * kStrip; c += W) {
      const i64 offset = k * from.k_bytes + c / kStrip * from.strip_bytes + c % kStrip * 4;
      const WordVector pairs = simd::read<WordVector>(shifted(from.data, offset));
      simd::write(to + c, pairs << 16);
      simd::write(to + kPanel + c, pairs & 0xffff0000u);
    }
  }
}

// c[strips * 16] = a b, for one fp32 row and a packed panel that is read once. Strips past the last repeat it.
template <class T>
NPU_OUTLINE void multiply_row(const f32* a, const T* b, i64 strip_bytes, i64 depth, i64 strips, f32* c, bool add) {
  constexpr bool kPairs = simd::same<T, bf16>;
  constexpr i64 kLine = kPairs ? 64 : kStrip * sizeof(T), kAhead = 3072;  // bytes
  constexpr int kVectors = kPanelStrips * kStripVectors, kSets = kVectors > 4 ? 1 : 2;
  Floats sums[kSets][kVectors] = {};
  const char* from[kPanelStrips];
  NPU_UNROLL for (int s = 0; s < kPanelStrips; ++s) from[s] = shifted(b, least(s, strips - 1) * strip_bytes);
  const auto add_to = [&](int set, int v, f32 left, Floats right) NPU_IN_PLACE {
    sums[set][v] = multiply_add(splat(left), right, sums[set][v]);
  };
  // Past the end of a strip come those of the next panel.
  const i64 bytes = (kPairs ? (depth + 1) / 2 : depth) * kLine, onward = strips * strip_bytes - bytes;
  const auto step = [&](i64 offset, int set) NPU_IN_PLACE {
    const i64 ahead = offset + kAhead + (offset + kAhead < bytes ? 0 : onward);
    NPU_UNROLL for (int v = 0; v < kVectors; ++v) {
      const char* const strip = from[v / kStripVectors];
      if (v % kStripVectors == 0) __builtin_prefetch(strip + ahead, 0, 2);
      const char* const at = strip + offset + v % kStripVectors * (kLine / kStripVectors);
      if constexpr (kPairs) {
        const WordVector pairs = simd::read<WordVector>(at);
        add_to(0, v, a[0], Floats{(simd::Reg<f32>)(pairs << 16)});
        add_to(kSets - 1, v, a[1], Floats{(simd::Reg<f32>)(pairs & 0xffff0000u)});
      } else {
        add_to(set, v, a[0], load(reinterpret_cast<const T*>(at)));
      }
    }
    a += 1 + kPairs;
  };
  i64 offset = 0;
  for (; !kPairs && offset + 2 * kLine <= bytes; offset += 2 * kLine) step(offset, 0), step(offset + kLine, kSets - 1);
  for (; offset < bytes; offset += kLine) step(offset, 0);
  NPU_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Floats total = kSets > 1 ? sums[0][v] + sums[kSets - 1][v] : sums[0][v];
    if (v < strips * kStripVectors) store(c + v * W, add ? total + load(c + v * W) : total);
  }
}

inline Sink sink_of(const Matmul& p) { return {p.epilogue, p.closure, p.m, p.n, p.touched}; }

class Multiplication {
 public:
  Multiplication(Context& ctx, const Matmul& problem) : ctx_(ctx), p_(problem), size_(size_of(problem.element)) {
    const bool single = p_.element == Element::kF32;
    const bool b_along_k = !p_.b_packed && (p_.b_k == 1 || p_.k == 1);
    // Transposing B costs about as much as folding the sums of k / 8 rows. A narrow B would leave lanes idle.
    const bool has_pairs = kHasPairs && p_.element == Element::kBF16, even = (p_.k | p_.b_n | p_.a_m) % 2 == 0;
    const i64 few_rows = has_pairs && !even ? 4 : 12;
    dots_ = b_along_k && p_.k >= W && (p_.m <= least(few_rows, p_.k / 8) || (p_.n <= 4 && p_.a_k == 1));
    streams_ = p_.m == 1 && p_.b_packed;
    pairs_ = has_pairs && !streams_ && (!dots_ || (even && p_.a_k == 1));
    a_in_place_ = p_.a_k == 1 && (pairs_ ? p_.k % 2 == 0 : single);
    // With many short rows, the traffic around the product outweighs that of reading B again from the last cache.
    const bool tall = single && p_.b_packed && p_.m >= 512 && p_.k <= 768 && p_.n <= kWidest;
    resident_ = p_.k * p_.n <= (tall ? 16 * kResident : kResident);
    // With few rows B is read about once, and the whole of a small one stays in the L1 cache.
    b_in_place_ = single && !p_.b_packed && p_.b_n == 1 && (p_.m <= 2 * kTileRows || p_.k * p_.b_k <= 8192);
  }

  NPU_OUTLINE void run() {
    // Reading an element of B takes as long as several multiply-adds.
    const i64 threads = threads_for(ctx_, double(p_.batch) * (p_.m + 4) * p_.n * p_.k);
    i64 most_rows = p_.b_packed ? 256 : 512, most_columns = kPanel, most_depth = pairs_ ? 2 * kDepth : kDepth;
    i64 unit = kPanel;
    if (dots_ || streams_) {
      most_rows = 16, most_columns = streamed_columns(p_.k * size_), unit = kStrip;
      most_depth = streams_ && size_ == 4 ? kDepth : 4096;
    } else if (p_.m <= 2 * kTileRows) {
      most_columns = 256;
      if (p_.b_packed) most_columns = streamed_columns(p_.k * size_);
      // Memory is read fastest along its rows, a few of them at a time.
      if (!p_.b_packed && p_.b_n == 1 && p_.k * p_.n > 32768) {
        most_columns = p_.m <= 2 ? 16384 : 4096;
        most_depth = p_.m <= 4 && p_.k * p_.n > 32 * kResident ? 8 : 16;
      }
    } else if (p_.b_packed && (size_ == 4 || pairs_) && resident_) {
      most_rows = p_.k * p_.n > kResident ? 48 : resident_rows(p_.n), most_columns = kWidest;
    } else if (!a_in_place_) {
      most_rows = 192, most_columns = 384, most_depth /= 2;
    } else if (p_.k <= 128) {
      most_rows = 128, most_columns = 256;
    }
    depth_ = even_part(p_.k, most_depth, least(most_depth, kStrip));
    const Blocks blocks(p_.batch, p_.m, p_.n, most_rows, most_columns, threads, unit);
    share_tasks(ctx_, blocks.count, threads, [&](Tasks tasks) { run_share(blocks, tasks); });
  }

 private:
  static constexpr i64 kWidest = 3072;  // block of whole rows
  Context& ctx_;
  const Matmul& p_;
  const i64 size_;
  i64 depth_;  // of one product, in elements
  bool dots_, streams_, pairs_, a_in_place_, b_in_place_, resident_;

  void run_share(const Blocks& blocks, Tasks tasks) const {
    const i64 ld = blocks.columns <= kPanel ? blocks.columns : spread_out(blocks.columns);
    const bool reads_packed = p_.b_packed && (streams_ || pairs_ || size_ == 4);
    const bool b_is_staged = !dots_ && !reads_packed && !(b_in_place_ && p_.n % kStrip == 0);
    const i64 c_words = blocks.rows * ld, b_words = b_is_staged ? round_up(depth_, kStrip) * kPanel : 0;
    // A few rows are copied whole, and serve every block along them.
    const bool keeps_a = !a_in_place_ && (dots_ || streams_) && p_.k <= 32768;
    const i64 a_words = a_in_place_ ? 0 : spread_out(blocks.rows) * spread_out(keeps_a ? p_.k : depth_);
    Scratch scratch(ctx_, (c_words + b_words + a_words) * 4);
    if (!scratch.data) return;
    f32* const c = reinterpret_cast<f32*>(scratch.data);
    f32* const a_buffer = c + c_words + b_words;
    Left kept{};
    for (i64 index, staged = -1; (index = tasks.next()) >= 0;) {
      const Blocks::Block block = blocks[index];
      const i64 rows_index = index / blocks.across;
      if (keeps_a && rows_index != staged) kept = left(block, 0, p_.k, a_buffer), staged = rows_index;
      if (p_.k == 0) __builtin_memset(c, 0, c_words * 4);
      Lookahead next;
      if (resident_ && p_.m > 2 * kTileRows) look_around(next, block);
      for (i64 k0 = 0; k0 < p_.k; k0 += depth_) {
        const Left a = keeps_a ? Left{shifted(kept.data, 4 * k0), kept.row_bytes, 4}
                               : left(block, k0, least(depth_, p_.k - k0), a_buffer);
        add_slice(block, k0, a, c, ld, c + c_words, next);
      }
      sink_of(p_)(block.batch, block.m0, block.m1, block.n0, block.n1, c, ld);
    }
  }

  void add_slice(const Blocks::Block& block, i64 k0, const Left& a, f32* c, i64 ld, f32* b_buffer,
                 Lookahead& next) const {
    const i64 depth = least(depth_, p_.k - k0), rows = block.m1 - block.m0;
    const char* b = shifted(p_.b, block.batch * p_.b_batch * size_);
    if (kHasPairs && dots_ && pairs_) {
      const f32* words = reinterpret_cast<const f32*>(b + (block.n0 * p_.b_n + k0) * 2);
      return multiply_rows<PairWords>(static_cast<const f32*>(a.data), a.row_bytes / 4, rows, words, p_.b_n / 2,
                                      block.n1 - block.n0, depth / 2, c, ld, k0 > 0);
    }
    if (dots_) {
      return with_element(p_.element, b, [&](auto* typed) {
        multiply_rows(static_cast<const f32*>(a.data), a.row_bytes / 4, rows, typed + block.n0 * p_.b_n + k0, p_.b_n,
                      block.n1 - block.n0, depth, c, ld, k0 > 0);
      });
    }
    for (i64 n = block.n0; n < block.n1; n += kPanel) {
      const i64 columns = least(kPanel, block.n1 - n), strips = ceil_div(columns, kStrip);
      if (streams_) {
        const f32* row = static_cast<const f32*>(a.data);
        const Right panel = packed(b, k0, n);
        with_element(p_.element, panel.data, [&](auto* typed) {
          multiply_row(row, typed, panel.strip_bytes, depth, strips, c + n - block.n0, k0 > 0);
        });
        continue;
      }
      const Product product{a, right(b, k0, depth, n, columns, b_buffer), c + n - block.n0, ld,
                            pairs_ ? (depth + 1) / 2 : depth, k0 > 0};
      if (!resident_ && p_.m > kTileRows) look_at_next_panel(next, b, block, k0, n, product.depth);
      if (pairs_) multiply<PairWords>(product, rows, strips, &next);
      else multiply(product, rows, strips, &next);
    }
  }

  Left left(const Blocks::Block& block, i64 k0, i64 depth, f32* buffer) const {
    const char* a = shifted(p_.a, (block.batch * p_.a_batch + block.m0 * p_.a_m + k0 * p_.a_k) * size_);
    const i64 rows = block.m1 - block.m0;
    if (a_in_place_) return {a, p_.a_m * size_, 4};
    if (pairs_ && p_.a_k == 1) {
      // An odd k leaves half a word, whose other half must be zero.
      const i64 ld = spread_out(depth_);
      for (i64 r = 0; r < rows; ++r) {
        buffer[r * ld + depth / 2] = 0;
        __builtin_memcpy(buffer + r * ld, a + r * p_.a_m * 2, depth * 2);
      }
      return {buffer, ld * 4, 4};
    }
    if (pairs_) {
      const i64 ld = spread_out(rows);
      stage_pairs(buffer, ld, reinterpret_cast<const bf16*>(a), p_.a_k, p_.a_m, depth, rows);
      return {buffer, 4, ld * 4};
    }
    const i64 ld = spread_out(most(depth, depth_));
    stage(buffer, ld, p_.element, a, p_.a_m, p_.a_k, rows, depth);
    return {buffer, ld * 4, 4};
  }

  Right packed(const char* b, i64 k0, i64 n) const {
    if (p_.element == Element::kBF16) return packed_panel(b, (p_.k + 1) / 2, k0 / 2, n);
    return packed_panel(b, p_.k, k0, n, size_);
  }

  Right right(const char* b, i64 k0, i64 depth, i64 n, i64 columns, f32* buffer) const {
    if (p_.b_packed) {
      const Right panel = packed(b, k0, n);
      if (size_ == 4 || pairs_) return panel;
      if (p_.element == Element::kBF16) {
        split_pairs(buffer, panel, (depth + 1) / 2, ceil_div(columns, kStrip));
      } else {
        for (i64 c = 0; c < columns; c += kStrip) {
          stage(buffer + c, kPanel, p_.element, shifted(panel.data, c / kStrip * panel.strip_bytes), kStrip, 1, depth,
                kStrip);
        }
      }
    } else {
      b += (k0 * p_.b_k + n * p_.b_n) * size_;
      if (b_in_place_ && columns % kStrip == 0) return {b, p_.b_k * 4, kStrip * 4};
      if (pairs_) stage_pairs(buffer, kPanel, reinterpret_cast<const bf16*>(b), p_.b_k, p_.b_n, depth, columns);
      else stage(buffer, kPanel, p_.element, b, p_.b_k, p_.b_n, depth, columns);
    }
    return {buffer, kPanel * 4, kStrip * 4};
  }

  // Where B stays in cache, fetches this block's destination and the next block's operands.
  void look_around(Lookahead& next, const Blocks::Block& block) const {
    const i64 rows = block.m1 - block.m0;
    if (p_.k == 0 || block.n1 - block.n0 < p_.n) return;
    sink_of(p_).announce(next, block.batch, block.m0, block.m1);
    const char* a_after = shifted(p_.a, (block.batch * p_.a_batch + block.m1 * p_.k) * size_);
    const char* b_after = shifted(p_.b, (block.batch + 1) * p_.b_batch * size_);
    if (p_.a_m == p_.k) next.add(a_after, rows * p_.k * size_);
    if (p_.b_batch && p_.b_batch <= p_.k * p_.n) next.add(b_after, p_.b_batch * size_);
    next.pace(rows, p_.n, pairs_ ? (p_.k + 1) / 2 : p_.k);
  }

  void look_at_next_panel(Lookahead& next, const char* b, const Blocks::Block& block, i64 k0, i64 n, i64 words) const {
    const Position then = following(block, k0 + depth_, k0, n, p_.k, p_.n);
    const i64 depth = least(depth_, p_.k - k0);
    next.clear();
    if (p_.b_packed) {
      add_panel(next, packed(b, then.k, then.n), p_.element == Element::kBF16 ? depth_ / 2 : depth_);
    } else if (p_.b_k == 1 && p_.b_n == p_.k) {
      // The columns of the next block are one range of memory, and each product fetches its share.
      next.add(b + ((n + block.n1 - block.n0) * p_.k + k0 * kPanel) * size_, depth * kPanel * size_);
    } else if (p_.b_n == 1) {
      next.add_rows(b + (then.k * p_.b_k + then.n) * size_, depth, p_.b_k * size_, kPanel * size_);
    }
    next.pace(block.m1 - block.m0, kPanel, words);
  }
};

// A result of one block can still use every thread: slices of k become a batch, whose results are then summed.
constexpr i64 kSlices = 16;

inline void multiply_in_slices(Context& ctx, const Matmul& p) {
  const i64 slice = p.k / kSlices, count = p.m * p.n, ld = round_up(p.n, kStrip), size = size_of(p.element);
  Scratch scratch(ctx, (p.m * ld + (kSlices + 1) * count) * 4);
  if (!scratch.data) return;
  f32* const total = reinterpret_cast<f32*>(scratch.data);
  f32* const parts = total + p.m * ld;
  Matmul part = p;
  part.batch = kSlices, part.k = slice, part.a_batch = slice * p.a_k, part.b_batch = slice * p.b_k;
  part.epilogue = nullptr, part.closure = parts;
  Multiplication(ctx, part).run();
  part.batch = 1, part.k = p.k % kSlices, part.closure = parts + kSlices * count;
  part.a = shifted(p.a, kSlices * part.a_batch * size), part.b = shifted(p.b, kSlices * part.b_batch * size);
  Multiplication(ctx, part).run();
  for (i64 m = 0; m < p.m; ++m) {
    for (i64 n = 0; n < p.n; n += W) {
      Floats sum{};
      for (i64 s = 0; s <= kSlices; ++s) sum = sum + load(parts + s * count + m * p.n + n, least(W, p.n - n));
      store(total + m * ld + n, sum);
    }
  }
  sink_of(p)(0, 0, p.m, 0, p.n, total, ld);
}

}  // namespace

void npu_matmul(Context& ctx, const Matmul& p) {
  if (p.batch == 0 || p.m == 0 || p.n == 0) return;
  if (p.k >= 8192 && p.batch == 1 && p.m <= kPanel && p.n <= kPanel && !p.b_packed) return multiply_in_slices(ctx, p);
  Multiplication(ctx, p).run();
}

}  // namespace npu
