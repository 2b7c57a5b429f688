// Matmul by a quantised matrix. One row multiplies the weights as they are dequantised, in registers. More rows share
// a dequantised block that stays in cache, and go through the fp32 microkernel.
#include "quantised_weights.h"
#include "nibble_pairs.h"

namespace npu {
namespace {

template <Code C, Formula F>
class QuantisedMultiplication {
 public:
  QuantisedMultiplication(Context& ctx, const QuantisedMatmul& p)
      : ctx_(ctx), p_(p), group_(p.k),
        round_{Rounder(p.rounding[0]), Rounder(p.rounding[1]), Rounder(p.rounding[2]), p.rounding[0] >= Element::kI8,
               p.rounding[0] == Element::kI8 ? -128 : 0} {
    const Factor* factors[] = {&p.zero, &p.scale, &p.offset};
    for (const Factor* factor : factors) group_ = factor->data ? least(group_, factor->k_group) : group_;
    run_ = run_along(p.along_k, p.along_n);
    along_k_ = (run_ == Run::kBytes || run_ == Run::kNibbles) && (group_ % W == 0 || group_ == p.k);
    if (!along_k_) run_ = run_along(p.along_n, p.along_k);
    const auto& digits = p.along_n.digits;
    const bool in_halves = digits[0].size == 2 * W && digits[1].size == 2 && digits[1].stride == 4;
    if (!along_k_ && run_ == Run::kBytes && in_halves && p.along_n.first == 0) run_ = Run::kHalves;
    row_bytes_ = (bit_of(p.along_k, kRowsAhead) - bit_of(p.along_k, 0)) / (8 * kRowsAhead);
  }

  NPU_OUTLINE void run() {
    const i64 threads = threads_for(ctx_, double(p_.batch) * (p_.m + 4) * p_.n * p_.k);
    const bool few_rows = p_.m <= kFewRows;
    i64 most_columns = 256, most_depth = kDepth / 2;
    if (few_rows) most_columns = along_k_ && group_ == p_.k ? streamed_columns(p_.k) : kPanel;
    if (few_rows && along_k_) most_depth = p_.m == 1 ? 32768 : 1024;
    else if (p_.m == 1) most_depth = 4096;
    // Rows that lie apart are read fastest a few at a time, in long runs.
    if (!along_k_ && few_rows && row_bytes_ > 128) most_columns = 1024, most_depth = kRowsAhead;
    // The staged factors stay in cache.
    most_depth = least(most_depth, round_up(128 * group_, kStrip));
    depth_ = most_depth == kRowsAhead ? kRowsAhead : even_part(p_.k, most_depth, 2 * kStrip);
    const Blocks blocks(p_.batch, p_.m, p_.n, 256, most_columns, threads, along_k_ && few_rows ? kStrip : kPanel);
    share_tasks(ctx_, blocks.count, threads, [&](Tasks tasks) { run_share(blocks, tasks); });
  }

 private:
  static constexpr i64 kRowsAhead = 32, kBytesAhead = 4096;
  static constexpr bool kMayPair = kHasPairs && is_nibble(C);
  Context& ctx_;
  const QuantisedMatmul& p_;
  i64 group_;  // the rows that share all their factors
  const Roundings round_;
  Run run_;
  bool along_k_;  // the direction of a vector of codes
  i64 row_bytes_, depth_;

  // Whether a single row goes through `nibble_pairs.h`.
  bool takes_pairs() const {
    if (!kMayPair || p_.m != 1 || p_.element != Element::kBF16 || (p_.k | group_) % (2 * W)) return false;
    const auto& along_k = p_.along_k.digits;
    if (!along_k_) {
      const bool is_panel = run_ == Run::kHalves && !along_k[1].size && along_k[0].stride == 16 * W;
      return is_panel && F == Formula::kUnrounded && p_.n % kPanel == 0;
    }
    const bool is_bf16 = F == Formula::kUnrounded ? !(p_.zero.data || p_.scale.data || p_.offset.data)
                                                  : p_.rounding[2] == Element::kBF16;
    // The digit that runs along memory must not wrap within two vectors.
    const int digit = along_k[0].stride < 0;
    const bool is_long = !along_k[digit + 1].size || along_k[digit].size % (digit ? W : 2 * W) == 0;
    return run_ == Run::kNibbles && is_bf16 && is_long;
  }

  bool stage_pairs(f32* to, const f32* a, const Slice& s) const {
    if constexpr (kMayPair) {
      if (!along_k_) return PanelPairs<C>::stage(to, a, s);
      LinePairs<C, F>::stage(to, a, s.k1 - s.k0);
    }
    return true;
  }

  void add_pairs(const Slice& s, const f32* a, f32* c) const {
    if constexpr (kMayPair) {
      if (along_k_) return LinePairs<C, F>::multiply(s, p_.along_n, lines_of(s, s.n1 - s.n0), round_, a, c);
      for (i64 n = s.n0; n < s.n1; n += kPanel) {
        const char* panel = s.codes + (bit_of(p_.along_n, n) + bit_of(p_.along_k, s.k0)) / 8;
        PanelPairs<C>::multiply(s, panel, s.factors + n - s.n0, a, c + n - s.n0);
      }
    }
  }

  void run_share(const Blocks& blocks, Tasks tasks) const {
    const i64 ld = spread_out(round_up(blocks.columns, kPanel)), lda = spread_out(depth_);
    const i64 c_words = blocks.rows * ld, a_words = round_up(blocks.rows, W) * lda;
    const i64 b_words = p_.m == 1 ? lda : 2 * kPanel * lda, factor_words = (depth_ / group_ + 2) * 3 * ld;
    Scratch scratch(ctx_, (c_words + a_words + b_words + factor_words) * 4 + depth_ * sizeof(Place));
    if (!scratch.data) return;
    f32 *const c = reinterpret_cast<f32*>(scratch.data), *const a = c + c_words, *const b = a + a_words;
    Slice slice{nullptr, 0, 0, 0, 0, ld, b + b_words, reinterpret_cast<Place*>(b + b_words + factor_words), group_};
    const Sink sink{p_.epilogue, p_.closure, p_.m, p_.n, p_.touched};
    const char* staged = nullptr;
    bool in_pairs = false;
    for (i64 index; (index = tasks.next()) >= 0;) {
      const Blocks::Block block = blocks[index];
      const i64 rows = block.m1 - block.m0;
      slice.codes = shifted(p_.codes, block.batch * p_.codes_batch), slice.n0 = block.n0, slice.n1 = block.n1;
      for (slice.k0 = 0; slice.k0 < p_.k; slice.k0 = slice.k1) {
        slice.k1 = least(p_.k, slice.k0 + depth_), slice.first_end = group_ - slice.k0 % group_;
        const i64 start = block.batch * p_.a_batch + block.m0 * p_.a_m + slice.k0 * p_.a_k;
        const char* from = shifted(p_.a, start * size_of(p_.element));
        // A single row with a single slice is the same for every block.
        if (from != staged || p_.m > 1 || depth_ < p_.k) {
          stage(a, lda, p_.element, staged = from, p_.a_m, p_.a_k, rows, slice.k1 - slice.k0);
          in_pairs = takes_pairs() && stage_pairs(b, a, slice);
          if (along_k_ || !in_pairs) find_places(slice);
        }
        const bool in_last_group = slice.k0 > 0 && (slice.k0 - depth_) / group_ == (slice.k1 - 1) / group_;
        if (F != Formula::kCode && !in_last_group) stage_factors(slice, block.batch);
        if (in_pairs) add_pairs(slice, b, c);
        else if (along_k_) add_lines(slice, a, lda, rows, b, c);
        else add_panels(slice, a, lda, rows, b, c);
      }
      sink(block.batch, block.m0, block.m1, block.n0, block.n1, c, ld);
    }
  }

  void find_places(const Slice& s) const {
    const BitAxis axis = p_.along_k;
    const i64 step = along_k_ ? W : 1, word_bits = run_ == Run::kWordsAcross ? 32 : 8;
    Place* place = s.places;
    for (i64 k = s.k0, end = s.k1; k < end; k += step) {
      *place++ = place_of(axis.digits[1].size ? bit_of(axis, k) : axis.first + k * axis.digits[0].stride, word_bits);
    }
  }

  NPU_OUTLINE void stage_factors(const Slice& s, i64 batch) const {
    const Floats bias = splat(f32(p_.bias - (C == Code::kI4 ? 8 : 0)));
    const i64 first = s.k0 / group_, ld = s.ld, columns = s.n1 - s.n0;
    const Factors part{batch, first * group_, group_, ceil_div(s.k1, group_) - first, s.n0, s.n1, p_.n};
    stage_factor(s.factors, 3 * ld, p_.zero, part);
    stage_factor(s.factors + ld, 3 * ld, p_.scale, part);
    stage_factor(s.factors + 2 * ld, 3 * ld, p_.offset, part);
    const bool has_zero = p_.zero.data, has_scale = p_.scale.data, has_offset = p_.offset.data;
    for (i64 g = 0; g < part.groups; ++g) {
      for (f32 *at = s.factors + 3 * ld * g, *end = at + columns; at < end; at += W) {
        const Floats zero = (has_zero ? load(at) : Floats{}) - bias, scale = has_scale ? load(at + ld) : splat(1.f);
        const Floats offset = has_offset ? load(at + 2 * ld) : Floats{};
        if constexpr (F == Formula::kWhole) {
          store(at, zero), store(at + ld, scale), store(at + 2 * ld, offset);
        } else if constexpr (F == Formula::kBF16Scale) {
          store(at + ld, scale * splat(0x1p16f + 1)), store(at + 2 * ld, scale * splat(-0x1p16f));
        } else {
          store(at + ld, scale), store(at + 2 * ld, multiply_add(Floats{} - zero, scale, offset));
        }
      }
    }
  }

  Quartet lines_of(const Slice& s, i64 columns) const {
    return Quartet(columns, p_.along_n.digits[0].stride / 8, (s.k1 - s.k0) * (run_ == Run::kBytes ? 2 : 1) / 2);
  }

  // Calls visit(i, k - k0, weights) for each vector along k of four of the columns from n on. Lanes past k hold the
  // weight of code 0.
  template <Run R, class Visit>
  NPU_INLINE void walk_lines(const Slice& s, i64 n, const Quartet& columns, const Visit& visit) const {
    const Roundings round = round_;
    const FourLines lines(s, p_.along_n, n, columns);
    const i64 depth = s.k1 - s.k0, ld = s.ld;
    const Place* place = s.places;
    for (i64 k = 0, end = s.first_end, at = 0; k < depth; end += group_, at += 3 * ld) {
      Dequantiser<F> dequantise[4];
      Floats tables[4];
      NPU_UNROLL for (int i = 0; i < 4; ++i) {
        const f32* const factors = lines.factors[i] + at;
        dequantise[i] = Dequantiser<F>([&](int which) NPU_IN_PLACE { return splat(factors[which * ld]); });
        if constexpr (has_table(C)) tables[i] = dequantise[i](code_value<C>(iota(0, 1).reg), round);
      }
      const auto give = [&](int i, Integers raw) NPU_IN_PLACE {
        visit(i, k, has_table(C) ? look_up(tables[i], raw) : dequantise[i](code_value<C>(raw), round));
      };
      const i64 stop = least(end, depth);
      for (; k + W <= stop; k += W, ++place) {
        __builtin_prefetch(lines.ahead[u64(k) / W & 3] + place->byte, 0, 2);
        const Integers shifts = shifts_for<R>(place->shift);
        NPU_UNROLL for (int i = 0; i < 4; ++i) give(i, read_codes<C, R>(lines.codes[i] + place->byte, shifts));
      }
      if (__builtin_expect(k < stop, 0)) {
        i64 bits[W];
        for (i64 lane = 0; lane < stop - k; ++lane) bits[lane] = bit_of(p_.along_k, s.k0 + k + lane);
        NPU_UNROLL for (int i = 0; i < 4; ++i) give(i, gather_codes<C>(lines.codes[i], 0, bits, stop - k));
        k = stop;
      }
    }
  }

  // Calls visit(v, k - k0, weights) for each row of the four vectors of columns from n on. What lies past the block is
  // of no meaning.
  template <Run R, class Visit>
  NPU_INLINE void walk_rows(const Slice& s, i64 n, const Visit& visit) const {
    const Roundings round = round_;
    const Floats table = code_value<C>(iota(0, 1).reg);
    const char* columns[4];
    Integers shifts[4];
    i64 bits[4 * W];
    NPU_UNROLL for (int v = 0; v < 4; ++v) {
      const Place place = place_of(bit_of(p_.along_n, n + v * W < s.n1 ? n + v * W : n));
      columns[v] = s.codes + place.byte, shifts[v] = shifts_for<R>(place.shift);
      if (R == Run::kHalves) columns[v] = columns[v % 2], shifts[v] = splat(v / 2 * 4).reg;
    }
    for (i64 i = 0; R == Run::kScattered && i < 4 * W; ++i) bits[i] = bit_of(p_.along_n, least(n + i, s.n1 - 1));
    const char* ahead = columns[0] + most(kRowsAhead * row_bytes_, kBytesAhead);
    const f32* factors = s.factors + n - s.n0;
    const i64 depth = s.k1 - s.k0, ld = s.ld;
    const Place* places = s.places;
    for (i64 k = 0, end = s.first_end; k < depth; end += group_, factors += 3 * ld) {
      Dequantiser<F> dequantise[4];
      NPU_UNROLL for (int v = 0; v < 4; ++v) {
        dequantise[v] = Dequantiser<F>([&](int which) NPU_IN_PLACE { return load(factors + which * ld + v * W); });
      }
      for (const i64 stop = least(end, depth); k < stop; ++k) {
        const Place row = places[k];
        NPU_UNROLL for (int v = 0; v < (R == Run::kWordsAcross ? 4 : 1); ++v) {
          __builtin_prefetch(ahead + row.byte + 4 * W * v, 0, 2);
        }
        NPU_UNROLL for (int v = 0; v < 4; ++v) {
          constexpr bool across = R == Run::kBytesAcross || R == Run::kWordsAcross;
          const Integers raw = R == Run::kScattered
                                   ? gather_codes<C>(s.codes, 8 * row.byte + row.shift, bits + v * W, W)
                                   : read_codes<C, R>(columns[v] + row.byte, across ? splat(row.shift).reg : shifts[v]);
          visit(v, k, dequantise[v](has_table(C) ? look_up(table, raw) : code_value<C>(raw), round));
        }
      }
    }
  }

  template <Run R>
  NPU_OUTLINE void dot_lines(const Slice& s, const f32* a, f32* c) const {
    for (Quartet columns = lines_of(s, s.n1 - s.n0); columns.has_more(); columns.advance()) {
      Floats sums[4] = {};
      walk_lines<R>(s, s.n0, columns, [&](int i, i64 k, Floats weights) NPU_IN_PLACE {
        sums[i] = multiply_add(load(a + k), weights, sums[i]);
      });
      columns.deliver(c, fold_four(sums), s.k0 > 0);
    }
  }

  template <Run R>
  NPU_OUTLINE void write_lines(const Slice& s, i64 n0, i64 n1, f32* to, i64 ld) const {
    for (Quartet columns = lines_of(s, n1 - n0); columns.has_more(); columns.advance()) {
      f32* const lines[] = {to + columns[0] * ld, to + columns[1] * ld, to + columns[2] * ld, to + columns[3] * ld};
      walk_lines<R>(s, n0, columns, [&](int i, i64 k, Floats weights) NPU_IN_PLACE { store(lines[i] + k, weights); });
    }
  }

  // With one row, adds its product to `to`. With more, writes the weights there, as a part of a panel.
  template <Run R>
  NPU_OUTLINE void use_rows(const Slice& s, i64 n, const f32* a, f32* to) const {
    if (p_.m > 1) {
      return walk_rows<R>(s, n, [&](int v, i64 k, Floats weights) NPU_IN_PLACE {
        store(to + k * kPanel + v * W, weights);
      });
    }
    Floats sums[4] = {};
    walk_rows<R>(s, n, [&](int v, i64 k, Floats weights) NPU_IN_PLACE {
      sums[v] = multiply_add(splat(a[k]), weights, sums[v]);
    });
    NPU_UNROLL for (int v = 0; v < 4; ++v) store(to + v * W, s.k0 ? sums[v] + load(to + v * W) : sums[v]);
  }

  // Whole bytes lie in one way only, so they need no other instance.
  static constexpr Run if_nibbles(Run run) { return is_nibble(C) ? run : Run::kBytes; }

  void add_lines(const Slice& s, const f32* a, i64 lda, i64 rows, f32* b, f32* c) const {
    constexpr Run kNibbles = if_nibbles(Run::kNibbles);
    if (p_.m == 1) return run_ == Run::kBytes ? dot_lines<Run::kBytes>(s, a, c) : dot_lines<kNibbles>(s, a, c);
    const i64 depth = s.k1 - s.k0, step = p_.m <= kFewRows ? 4 : kStrip;
    f32* const panel = b + kPanel * lda;
    for (i64 n = s.n0; n < s.n1; n += step) {
      const i64 end = least(n + step, s.n1), column = n - s.n0, first = column / kPanel * kPanel;
      run_ == Run::kBytes ? write_lines<Run::kBytes>(s, n, end, b, lda) : write_lines<kNibbles>(s, n, end, b, lda);
      if (p_.m <= kFewRows) {
        multiply_rows(a, lda, rows, b, lda, end - n, depth, c + column, s.ld, s.k0 > 0);
        continue;
      }
      stage_as(panel + column - first, kPanel, b, 1, lda, depth, end - n);
      if (end == s.n1 || column + step == first + kPanel) multiply_panel(s, a, lda, rows, panel, c, first);
    }
  }

  void add_panels(const Slice& s, const f32* a, i64 lda, i64 rows, f32* panel, f32* c) const {
    for (i64 n = s.n0; n < s.n1; n += 4 * W) {
      const i64 column = n - s.n0, first = column / kPanel * kPanel;
      f32* const to = p_.m == 1 ? c + column : panel + column - first;
      switch (n + 4 * W > s.n1 && s.n1 % W ? Run::kScattered : run_) {
        case Run::kBytes: use_rows<Run::kBytes>(s, n, a, to); break;
        case Run::kNibbles: use_rows<if_nibbles(Run::kNibbles)>(s, n, a, to); break;
        case Run::kHalves: use_rows<if_nibbles(Run::kHalves)>(s, n, a, to); break;
        case Run::kBytesAcross: use_rows<if_nibbles(Run::kBytesAcross)>(s, n, a, to); break;
        case Run::kWordsAcross: use_rows<if_nibbles(Run::kWordsAcross)>(s, n, a, to); break;
        case Run::kScattered: use_rows<Run::kScattered>(s, n, a, to);
      }
      const bool is_full = n + 4 * W >= s.n1 || column + 4 * W == first + kPanel;
      if (p_.m > 1 && is_full) multiply_panel(s, a, lda, rows, panel, c, first);
    }
  }

  void multiply_panel(const Slice& s, const f32* a, i64 lda, i64 rows, const f32* panel, f32* c, i64 first) const {
    const Product product{{a, lda * 4, 4}, {panel, kPanel * 4, kStrip * 4}, c + first, s.ld, s.k1 - s.k0, s.k0 > 0};
    multiply(product, rows, ceil_div(least(kPanel, s.n1 - s.n0 - first), kStrip));
  }
};

inline void deliver_zeros(const QuantisedMatmul& p) {
  alignas(64) const f32 zeros[kStrip] = {};
  const Sink sink{p.epilogue, p.closure, p.m, p.n, p.touched};
  for (i64 batch = 0; batch < p.batch; ++batch) {
    for (i64 n = 0; n < p.n; n += kStrip) sink(batch, 0, p.m, n, least(p.n, n + kStrip), zeros, 0);
  }
}

}  // namespace

template <Code C, Formula F>
void npu_quantised_matmul(Context& ctx, const QuantisedMatmul& p) {
  if (p.batch == 0 || p.m == 0 || p.n == 0) return;
  if (p.k == 0) return deliver_zeros(p);
  if constexpr (C == Code::kI8 && F == Formula::kCode) {
    const auto &along_k = p.along_k.digits, &along_n = p.along_n.digits;
    if (p.batch == 1 && along_k[0].stride == 8 && !along_k[1].size && !along_n[1].size) {
      const void* const b = shifted(p.codes, (p.along_k.first + p.along_n.first) / 8);
      const Matmul plain{p.element, 1, p.m, p.n, p.k, p.a, 0, p.a_m, p.a_k,
                         b, 0, 1, along_n[0].stride / 8, 0, p.epilogue, p.closure};
      if (npu_fixed_point_matmul(ctx, plain)) return;
    }
  }
  QuantisedMultiplication<C, F>(ctx, p).run();
}

}  // namespace npu
