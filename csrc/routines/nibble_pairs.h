// One bf16 row by 4-bit weights, with the CPU's bf16 dot instruction. A table lookup gives 32 weights at once.
namespace npu {
namespace {

#if defined(NPU_AVX512) && defined(__AVX512BF16__)
typedef simd::Reg<u16> Halves;

NPU_INLINE Halves round_to_pairs(Floats first, Floats second) {
  Halves out;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(out) : "v"(first.reg), "v"(second.reg));
  return out;
}

NPU_INLINE Halves load_pairs(const f32* from) { return round_to_pairs(load(from), load(from + W)); }

// Only the low five bits of an index count.
NPU_INLINE Halves look_up(Halves table, Halves index) {
  asm("vpermw %2, %1, %0" : "=v"(index) : "v"(index), "v"(table));
  return index;
}

NPU_INLINE Halves in_each_quarter(const char* from) {
  Halves out;
  asm("vbroadcasti32x4 %1, %0" : "=v"(out) : "m"(*reinterpret_cast<const char(*)[16]>(from)));
  return out;
}

NPU_INLINE Floats add_pairs(Floats a, Halves b, Floats sum) {
  return PairWords::accumulate(a, {(simd::Reg<f32>)b}, sum);
}

template <class Function>
NPU_INLINE Halves halves_by(Function function) {
  Halves out;
  NPU_UNROLL for (int i = 0; i < 2 * W; ++i) out[i] = function(i);
  return out;
}

// For codes along k, whose weights are bf16. Each quarter of a vector takes its own nibble of the same eight halves.
template <Code C, Formula F>
struct LinePairs {
  static void stage(f32* to, const f32* a, i64 depth) {
    const Halves order = halves_by([](int i) { return i % 8 * 4 + i / 8; });
    for (i64 k = 0; k < depth; k += 2 * W) simd::write(to + k / 2, look_up(load_pairs(a + k), order));
  }

  static NPU_OUTLINE void multiply(const Slice& s, const BitAxis& along_n, Quartet columns, const Roundings round,
                                   const f32* a, f32* c) {
    const Halves shifts = halves_by([](int i) { return i / 8 * 4; }) ^ u16(s.places->shift);
    const Floats codes = code_value<C>(iota(0, 1).reg);
    const i64 depth = s.k1 - s.k0, ld = s.ld, group = s.group;
    for (; columns.has_more(); columns.advance()) {
      const FourLines lines(s, along_n, s.n0, columns);
      Floats sums[4] = {};
      const Place* place = s.places;
      for (i64 k = 0, end = s.first_end, at = 0; k < depth; end += group, at += 3 * ld) {
        Halves tables[4];
        NPU_UNROLL for (int i = 0; i < 4; ++i) {
          // The conversion is the last rounding.
          const Dequantiser<F == Formula::kWhole ? F : Formula::kUnrounded> dequantise(
              [&](int which) NPU_IN_PLACE { return splat(lines.factors[i][at + which * ld]); });
          const Floats weights = dequantise(codes, round);
          tables[i] = round_to_pairs(weights, weights);
        }
        for (const i64 stop = least(end, depth); k < stop; k += 2 * W, place += 2) {
          __builtin_prefetch(lines.ahead[u64(k) / (2 * W) & 3] + place->byte, 0, 2);
          NPU_UNROLL for (int i = 0; i < 4; ++i) {
            const Halves raw = in_each_quarter(lines.codes[i] + place->byte);
            sums[i] = add_pairs(load(a + k / 2), look_up(tables[i], raw >> shifts), sums[i]);
          }
        }
      }
      columns.deliver(c, fold_four(sums), s.k0 > 0);
    }
  }
};

// For a panel of `Run::kHalves` whose rows follow each other, and a formula that rounds nothing. The factors are
// applied to a group's sum, which would make NaN of an infinity in the row.
template <Code C>
struct PanelPairs {
  static constexpr int kMiddle = 8;  // is taken from the codes, so that the two parts of a sum do not cancel

  // Writes the row as pairs, and after them the sum of each group. Returns whether those are finite.
  static bool stage(f32* to, const f32* a, const Slice& s) {
    const i64 depth = s.k1 - s.k0;
    f32 *total = to + depth / 2, all = 0;
    for (i64 k = 0, end = s.first_end; k < depth; end += s.group, all += *total++ * 0x1p16f) {
      Floats sum{};
      for (; k < least(end, depth); k += 2 * W) {
        simd::write(to + k / 2, load_pairs(a + k));
        sum = sum + load(a + k) + load(a + k + W);
      }
      *total = fold_add(sum);
    }
    return all - all == 0;
  }

  static NPU_OUTLINE void multiply(const Slice& s, const char* panel, const f32* factors, const f32* a, f32* c) {
    using namespace simd;
    const Floats codes = code_value<C>(iota(0, 1).reg) - splat(f32(kMiddle));
    const Halves table = round_to_pairs(codes, codes);
    const Halves rows_in_turn = halves_by([](int i) { return i / 2 + i % 2 * W; });
    const i64 depth = s.k1 - s.k0, ld = s.ld, group = s.group;
    const f32* total = a + depth / 2;
    Floats results[4] = {};
    for (i64 k = 0, end = s.first_end; k < depth; end += group, factors += 3 * ld, ++total) {
      Floats sums[4] = {};  // of each nibble of a half: columns 2j, 2j + 32, 2j + 1 and 2j + 33
      for (const i64 stop = least(end, depth); k < stop; k += 2) {
        __builtin_prefetch(panel + 32 * k + 4096, 0, 2);
        const Halves raw = look_up(read<Halves>(panel + 32 * k), rows_in_turn);
        const Floats pair = splat(a[k / 2]);
        NPU_UNROLL for (int i = 0; i < 4; ++i) sums[i] = add_pairs(pair, look_up(table, raw >> 4 * i), sums[i]);
      }
      NPU_UNROLL for (int v = 0; v < 4; ++v) {
        const Reg<f32> even = sums[v / 2].reg, odd = sums[v / 2 + 2].reg;
        const Floats sum{v % 2 ? shuffle<Zip<1, W>, f32>(even, odd) : shuffle<Zip<0, W>, f32>(even, odd)};
        const Floats scale = load(factors + ld + v * W);
        const Floats offset = multiply_add(scale, splat(f32(kMiddle)), load(factors + 2 * ld + v * W));
        results[v] = multiply_add(sum, scale, multiply_add(splat(*total), offset, results[v]));
      }
    }
    NPU_UNROLL for (int v = 0; v < 4; ++v) store(c + v * W, s.k0 ? results[v] + load(c + v * W) : results[v]);
  }
};
#else
template <Code, Formula> struct LinePairs;
template <Code> struct PanelPairs;
#endif

}  // namespace
}  // namespace npu
