// Reads a quantised matrix: where its codes lie, its factors, and the formula that makes weights of them.
namespace npu {
namespace {

typedef simd::Reg<i32> Integers;

constexpr bool is_nibble(Code code) { return code == Code::kI4 || code == Code::kU4; }

// A vector holds a table of all 16 values of a nibble, and one instruction looks them up.
constexpr bool has_table(Code code) { return is_nibble(code) && W == 16; }

NPU_INLINE Floats look_up(Floats table, Integers index) {
  Floats out{};
#ifdef NPU_AVX512
  asm("vpermps %2, %1, %0" : "=v"(out.reg) : "v"(index), "v"(table.reg));
#endif
  return out;
}

NPU_INLINE Floats to_floats(Integers x) { return {__builtin_convertvector(x, simd::Reg<f32>)}; }

// A nibble comes with other bits above it. A signed one is given as 8 more than it is, which the zero point undoes.
template <Code C>
NPU_INLINE Floats code_value(Integers raw) {
  return to_floats(is_nibble(C) ? (raw & 15) ^ (C == Code::kI4 ? 8 : 0) : raw);
}

inline i64 bit_of(const BitAxis& axis, i64 position) {
  i64 bit = axis.first;
  int digit = 0;
  for (; digit < 3 && axis.digits[digit + 1].size; ++digit) {
    bit += position % axis.digits[digit].size * axis.digits[digit].stride;
    position /= axis.digits[digit].size;
  }
  return bit + position * axis.digits[digit].stride;
}

inline bool is_multiple(const BitAxis& axis, i64 bits) {
  i64 all = axis.first;
  for (const auto& digit : axis.digits) all |= digit.stride;
  return all % bits == 0;
}

// How the W codes of a vector lie in memory.
enum class Run {
  kBytes,         // one in each byte. Where in it depends on the vector's place along the run.
  kNibbles,       // two in each byte, in either order
  kHalves,        // as kBytes, with two vectors in the low nibbles and the next two in the high ones
  kBytesAcross,   // one in each byte. Where in it depends on the other coordinate.
  kWordsAcross,   // the same in 32-bit words
  kScattered,
};

inline Run run_along(const BitAxis& axis, const BitAxis& other) {
  const auto runs = [&](int digit, i64 stride, i64 length) {
    const auto& own = axis.digits[digit];
    return own.stride == stride && (own.size % length == 0 || !axis.digits[digit + 1].size);
  };
  if (is_multiple(other, 8)) {
    if (runs(0, 8, W)) return Run::kBytes;
    const bool high_first = axis.first == 4 && axis.digits[0].size == 2 && axis.digits[0].stride == -4;
    const bool whole_bytes = (axis.digits[1].stride | axis.digits[2].stride | axis.digits[3].stride) % 8 == 0;
    if (whole_bytes && (high_first ? runs(1, 8, W / 2) : axis.first == 0 && runs(0, 4, W))) return Run::kNibbles;
  } else if (is_multiple(axis, 8) && runs(0, 8, W)) {
    return Run::kBytesAcross;
  } else if (is_multiple(axis, 32) && runs(0, 32, W)) {
    return Run::kWordsAcross;
  }
  return Run::kScattered;
}

struct Place {
  i64 byte;
  i32 shift;
};

inline Place place_of(i64 bit, i64 word_bits = 8) { return {(bit & -word_bits) / 8, i32(bit & (word_bits - 1))}; }

// The shifts that bring each code of a vector to the bottom of its lane.
template <Run R>
NPU_INLINE Integers shifts_for(const i32& shift) {
  return R == Run::kNibbles ? (iota(0, 4).reg & 31) ^ shift : splat(shift).reg;
}

struct EachEightTimes {
  static constexpr int at(int i, int) { return i / 8; }
};

template <Code C, Run R>
NPU_INLINE Integers read_codes(const char* at, Integers shifts) {
  using namespace simd;
  if constexpr (C == Code::kI8) return load(reinterpret_cast<const i8*>(at)).reg;
  else if constexpr (C == Code::kU8) return load(reinterpret_cast<const u8*>(at)).reg;
  else if constexpr (R == Run::kWordsAcross) return read<Integers>(at) >> shifts;
  else if constexpr (R != Run::kNibbles) return load(reinterpret_cast<const u8*>(at)).reg >> shifts;
  else if constexpr (W == 4) return splat(i32(read<u16>(at))).reg >> shifts;
  else if constexpr (W == 8) return splat(read<i32>(at)).reg >> shifts;
  else return (Integers)shuffle<EachEightTimes, i32>(splat(read<i64>(at)).low, Reg<i64>{}) >> shifts;
}

// Reads `count` codes one by one, each some bits further than `bit`.
template <Code C>
NPU_OUTLINE Integers gather_codes(const char* codes, i64 bit, const i64* further, i64 count) {
  Integers out{};
  for (i64 i = 0; i < count; ++i) {
    const i64 at = bit + further[i];
    out[i] = C == Code::kI8 ? i8(codes[at >> 3]) : u8(codes[at >> 3]) >> (at & 7);
  }
  return out;
}

// Rounds to the nearest value with fewer bits, ties to even, by Veltkamp's split: x * (2^d + 1) loses x's last d bits.
struct Rounder {
  f32 power;

  explicit Rounder(Element to) : power(to == Element::kBF16 ? 0x1p16f : to == Element::kF16 ? 0x1p13f : 0) {}
  NPU_INLINE Floats operator()(Floats x) const {
    const Floats large = multiply_add(x, splat(power), x);
    return large + (x - large);
  }
};

struct Roundings {
  Rounder difference, product, sum;
  bool wraps;
  i32 lowest;
};

// Turns the codes of a group into weights. Short of kWhole, `offset` has taken in the zero point.
template <Formula F>
struct Dequantiser {
  Floats zero, scale, offset;

  Dequantiser() = default;
  template <class Fetch>
  NPU_INLINE Dequantiser(const Fetch& fetch) : zero{}, scale{}, offset{} {
    if constexpr (F == Formula::kWhole) zero = fetch(0);
    if constexpr (F != Formula::kCode) scale = fetch(1), offset = fetch(2);
  }

  NPU_INLINE Floats operator()(Floats code, const Roundings& round) const {
    if constexpr (F == Formula::kCode) return code;
    // The same split in two steps, with the scale times 2^16 + 1 and times -2^16. It needs a product of 16 bits.
    if constexpr (F == Formula::kBF16Scale) return multiply_add(code, offset, code * scale);
    if constexpr (F == Formula::kUnrounded) return multiply_add(code, scale, offset);
    if constexpr (F == Formula::kRoundedOnce) return round.sum(multiply_add(code, scale, offset));
    Floats difference = code - zero;
    if (round.wraps) difference = to_floats(((op_cast<i32>(difference).reg - round.lowest) & 255) + round.lowest);
    return round.sum(round.product(round.difference(difference) * scale) + offset);
  }
};

// The part of the factors that a block needs: `groups` groups of `group` rows from row k on, and columns [n0, n1).
struct Factors {
  i64 batch, k, group, groups, n0, n1, all_columns;
};

struct Evens {
  static constexpr int at(int i, int) { return 2 * i; }
};

template <class T>
NPU_OUTLINE void stage_factor_as(f32* to, i64 ld, const T* from, const Factor& factor, const Factors& part) {
  const i64 n0 = part.n0, n1 = part.n1, stride = factor.n_stride;
  if (factor.n_group == 1 && factor.k_group == part.group && factor.k_stride == 1 && part.groups >= W / 2) {
    for (i64 n = n0; n < n1; n += W) {
      for (i64 g = 0; g < part.groups; g += W) {
        Vec<Value<T>> square[W];
        const i64 groups = least(W, part.groups - g);
        load_transposed(from + n * stride + part.k / part.group + g, stride, least(W, n1 - n), groups, square);
        for (i64 i = 0; i < groups; ++i) store(to + (g + i) * ld + n - n0, op_cast<f32>(square[i]));
      }
    }
    return;
  }
  for (i64 g = 0; g < part.groups; ++g, to += ld) {
    const T* row = from + (part.k + g * part.group) / factor.k_group * factor.k_stride;
    for (i64 n = n0; factor.n_group > 1 && n < n1; ++n) to[n - n0] = get(row + n / factor.n_group * stride);
    for (i64 n = n0; factor.n_group == 1 && n < n1; n += W) {
      __builtin_prefetch(row + (n + n1 - n0) * stride, 0, 2);  // for the next block
      if (stride == 2 && n + W < part.all_columns) {  // scales and offsets in turn
        const Floats low = op_cast<f32>(load(row + 2 * n)), high = op_cast<f32>(load(row + 2 * n + W));
        simd::write(to + n - n0, simd::shuffle<Evens, f32>(low.reg, high.reg));
        continue;
      }
      const Vec<bool> inside = first_lanes(least(W, n1 - n));
      const auto values = stride == 1 ? load(row + n, inside) : load_strided(row + n * stride, stride, inside);
      store(to + n - n0, op_cast<f32>(values));
    }
  }
}

// Writes a factor as fp32, with a row for each group.
NPU_OUTLINE void stage_factor(f32* to, i64 ld, const Factor& factor, const Factors& part) {
  if (!factor.data) return;
  const i64 start = part.batch * factor.batch;
  const auto stage_from = [&](auto* typed) { stage_factor_as(to, ld, typed + start, factor, part); };
  if (factor.element == Element::kI8) stage_from(static_cast<const i8*>(factor.data));
  else if (factor.element == Element::kU8) stage_from(static_cast<const u8*>(factor.data));
  else with_element(factor.element, factor.data, stage_from);
}

// Rows [k0, k1) of the weights, for the columns [n0, n1) of a block.
struct Slice {
  const char* codes;
  i64 k0, k1, n0, n1, ld;
  f32* factors;          // [group, zero or scale or offset, ld]
  Place* places;         // of each vector along k, or else of each row
  i64 group, first_end;  // the rows that share all their factors, and how many of the first group are left at k0
};

// Four columns whose codes run along k, counted from n.
struct FourLines {
  const char *codes[4], *ahead[4];
  const f32* factors[4];

  NPU_INLINE FourLines(const Slice& s, const BitAxis& along_n, i64 n, const Quartet& columns) {
    NPU_UNROLL for (int i = 0; i < 4; ++i) {
      codes[i] = s.codes + bit_of(along_n, n + columns[i]) / 8;
      ahead[i] = codes[i] + columns.ahead(), factors[i] = s.factors + n + columns[i] - s.n0;
    }
  }
};

}  // namespace
}  // namespace npu
