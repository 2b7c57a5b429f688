// Loads and stores, which convert between a storage type S and the type that its values are computed in.
// Nothing needs alignment, and memory under a lane that is masked off is never touched. Follows simd_ops.h.
#ifndef NPU_SIMD_MEMORY_H
#define NPU_SIMD_MEMORY_H

namespace npu {
namespace simd {

// `value` is the type to compute in, and `element` the integer that has the storage's bits.
template <class V, class E> struct Format { typedef V value; typedef E element; };
template <class S> struct Storage : Format<S, S> {};
template <> struct Storage<f32> : Format<f32, i32> {};
template <> struct Storage<f64> : Format<f64, i64> {};
template <> struct Storage<f16> : Format<f32, u16> {};
template <> struct Storage<bf16> : Format<f32, u16> {};
template <> struct Storage<i16> : Format<i32, i16> {};
template <> struct Storage<i8> : Format<i32, i8> {};
template <> struct Storage<u8> : Format<i32, u8> {};
template <> struct Storage<b8> : Format<bool, u8> {};
template <class S> using Element = typename Storage<S>::element;

}  // namespace simd

template <class S> using Value = typename simd::Storage<S>::value;

namespace simd {

// The two conversions for storage narrower than 32 bits.
template <class S> NPU_INLINE Vec<Value<S>> decode(Packed<Element<S>> packed) {
  if constexpr (same<S, f16>) return {from_f16(packed)};
  else if constexpr (same<S, bf16>) return {(Reg<f32>)(widen<u16>(packed) << 16)};
  else return op_cast<Value<S>>(Vec<i32>{widen<Element<S>>(packed)});
}
template <class S> NPU_INLINE Packed<Element<S>> encode(Vec<Value<S>> v) {
  if constexpr (same<S, f16>) return to_f16(v.reg);
  else if constexpr (same<S, bf16>) return narrow<u16>((Reg<i32>)((Reg<u32>)op_round_bf16(v).reg >> 16));
  else return narrow<Element<S>>(op_cast<i32>(v).reg);
}

template <class R> NPU_INLINE R read(const void* p) {
  typedef R Unaligned __attribute__((aligned(1), may_alias));
  return *(const Unaligned*)p;
}
template <class R> NPU_INLINE void write(void* p, R r) {
  typedef R Unaligned __attribute__((aligned(1), may_alias));
  *(Unaligned*)p = r;
}

}  // namespace simd

template <class S> NPU_INLINE Value<S> get(const S* p) {
  using namespace simd;
  if constexpr (same<S, f16>) return from_f16(Packed<u16>{p->bits})[0];
  else if constexpr (same<S, bf16>) return bits_as<f32>(u32(p->bits) << 16);
  else if constexpr (same<S, b8>) return p->byte != 0;
  else return *p;
}

template <class S> NPU_INLINE void put(S* p, Value<S> x) {
  using namespace simd;
  if constexpr (same<S, f16>) p->bits = to_f16(splat(x).reg)[0];
  else if constexpr (same<S, bf16>) p->bits = bits_as<u32>(op_round_bf16(x)) >> 16;
  else if constexpr (same<S, b8>) p->byte = x;
  else *p = S(x);
}

template <class S> NPU_INLINE Vec<Value<S>> load(const S* p) {
  using namespace simd;
  typedef Packed<Element<S>> P;
  if constexpr (sizeof(S) == 8) return {read<Reg<S>>(p), read<Reg<S>>(p + W / 2)};
  else if constexpr (sizeof(S) == 4) return {read<Reg<S>>(p)};
  else if constexpr (sizeof(S) * W == 4) return decode<S>((P)Reg<u32, 16>{read<u32>(p)});
  else if constexpr (sizeof(S) * W == 8) return decode<S>((P)Reg<u64, 16>{read<u64>(p)});
  else return decode<S>(read<P>(p));
}

template <class S> NPU_INLINE void store(S* p, Vec<Value<S>> v) {
  using namespace simd;
  if constexpr (sizeof(S) == 8) write(p, v.low), write(p + W / 2, v.high);
  else if constexpr (sizeof(S) == 4) write(p, v.reg);
  else if constexpr (sizeof(S) * W == 4) write(p, ((Reg<u32, 16>)encode<S>(v))[0]);
  else if constexpr (sizeof(S) * W == 8) write(p, ((Reg<u64, 16>)encode<S>(v))[0]);
  else write(p, encode<S>(v));
}

namespace simd {

// Inserting the elements one by one takes half the time of a hardware gather.
template <class S, int... I> NPU_INLINE auto load_spaced(const S* p, i64 stride, Indices<I...>) {
  typedef Element<S> E;
  if constexpr (sizeof(S) >= 4) return Reg<S>{p[I * stride]...};
  else return Packed<E>{read<E>(p + I * stride)...};
}

// Lane i of those that are on comes from p[offset(i)].
template <class S, class F> NPU_INLINE Vec<Value<S>> load_by_lane(const S* p, F offset, Vec<bool> m) {
  S buffer[W] = {};
  for (u32 on = lane_bits(m); on; on &= on - 1) buffer[__builtin_ctz(on)] = p[offset(__builtin_ctz(on))];
  return load(buffer);
}

#ifdef NPU_AVX
// Converts to whichever pointer a builtin takes: the compilers disagree.
struct Address {
  const void* p;
  template <class P> NPU_INLINE operator P*() const { return (P*)p; }
};

// Whether the hardware masks accesses to elements of this size.
template <class S> constexpr bool maskable = W == 16 || sizeof(S) >= 4;

// One register's worth of elements of S. R is the register.
template <class R, class S, class Mask> NPU_INLINE R read_masked(const S* p, Mask m) {
#ifdef NPU_AVX512
  if constexpr (sizeof(S) == 8) return (R)__builtin_ia32_loaddqudi512_mask(Address{p}, Quads{}, m);
  else if constexpr (sizeof(S) == 4) return (R)__builtin_ia32_loaddqusi512_mask(Address{p}, Reg<i32>{}, m);
  else if constexpr (sizeof(S) == 2) return (R)__builtin_ia32_loaddquhi256_mask(Address{p}, Packed<i16>{}, m);
  else return (R)__builtin_ia32_loaddquqi128_mask(Address{p}, Packed<char>{}, m);
#else
  return (R)__builtin_ia32_maskloadps256(Address{p}, (Reg<i32>)m);
#endif
}

template <class R, class S, class Mask> NPU_INLINE void write_masked(S* p, R r, Mask m) {
#ifdef NPU_AVX512
  if constexpr (sizeof(S) == 8) __builtin_ia32_storedqudi512_mask(Address{p}, (Quads)r, m);
  else if constexpr (sizeof(S) == 4) __builtin_ia32_storedqusi512_mask(Address{p}, (Reg<i32>)r, m);
  else if constexpr (sizeof(S) == 2) __builtin_ia32_storedquhi256_mask(Address{p}, (Packed<i16>)r, m);
  else __builtin_ia32_storedquqi128_mask(Address{p}, (Packed<char>)r, m);
#else
  __builtin_ia32_maskstoreps256(Address{p}, (Reg<i32>)m, (Reg<f32>)r);
#endif
}

// Half of a gather of 32-bit or 64-bit elements.
template <int High, class S> NPU_INLINE auto gather_half(const S* p, Vec<i64> all_offsets, Vec<bool> m) {
  Quads offsets = (Quads)(High ? all_offsets.high : all_offsets.low);
  if constexpr (sizeof(S) == 8) {
#if defined(NPU_AVX512)
    return (Reg<S>)__builtin_ia32_gatherdiv8di(Quads{}, p, offsets, half_mask<High>(m), 8);
#elif defined(__clang__)
    return (Reg<S>)__builtin_ia32_gatherq_q256(Quads{}, (const long long*)p, offsets, (Quads)half_mask<High>(m), 8);
#else
    return (Reg<S>)__builtin_ia32_gatherdiv4di(Quads{}, (const long long*)p, offsets, (Quads)half_mask<High>(m), 8);
#endif
  } else {
    HalfReg<i32> zero = {};
#if defined(NPU_AVX512)
    return (HalfReg<S>)__builtin_ia32_gatherdiv16si(zero, p, offsets, half_mask<High>(m), 4);
#elif defined(__clang__)
    return (HalfReg<S>)__builtin_ia32_gatherq_d256(zero, (const i32*)p, offsets, half<High, i32>(m.reg), 4);
#else
    return (HalfReg<S>)__builtin_ia32_gatherdiv4si256(zero, (const i32*)p, offsets, half<High, i32>(m.reg), 4);
#endif
  }
}
#endif

}  // namespace simd

template <class S> NPU_INLINE Vec<Value<S>> gather(const S* p, Vec<i64> offsets, Vec<bool> m) {
  using namespace simd;
#ifdef NPU_AVX
  if constexpr (sizeof(S) == 8) return {gather_half<0>(p, offsets, m), gather_half<1>(p, offsets, m)};
  if constexpr (sizeof(S) == 4) return {join<S>(gather_half<0>(p, offsets, m), gather_half<1>(p, offsets, m))};
#endif
  Lanes<i64> lanes = bits_as<Lanes<i64>>(offsets);
  return load_by_lane(p, [&](int i) { return lanes.at[i]; }, m);
}

template <class S> NPU_INLINE Vec<Value<S>> load_strided(const S* p, i64 stride, Vec<bool> m) {
  using namespace simd;
  if (__builtin_expect(fold_and(m), 1)) {
    if constexpr (sizeof(S) == 8)
      return {load_spaced(p, stride, UpTo<W / 2>()), load_spaced(p + W / 2 * stride, stride, UpTo<W / 2>())};
    else if constexpr (sizeof(S) == 4) return {load_spaced(p, stride, UpTo<W>())};
    else return decode<S>(load_spaced(p, stride, UpTo<W>()));
  }
  if constexpr (W > 4 && sizeof(S) >= 4) return gather(p, iota<i64>(0, stride), m);
  else return load_by_lane(p, [=](int i) { return i * stride; }, m);
}

template <class S> NPU_INLINE void store_strided(S* p, i64 stride, Vec<Value<S>> v, Vec<bool> m) {
  S buffer[W];
  store(buffer, v);
  if (__builtin_expect(fold_and(m), 1)) {
    NPU_UNROLL for (int i = 0; i < W; i++) p[i * stride] = buffer[i];
    return;
  }
  for (u32 on = lane_bits(m); on; on &= on - 1) p[__builtin_ctz(on) * stride] = buffer[__builtin_ctz(on)];
}

template <class S> NPU_INLINE Vec<Value<S>> load(const S* p, Vec<bool> m) {
  using namespace simd;
#ifdef NPU_AVX
  if constexpr (sizeof(S) == 8)
    return {read_masked<Reg<S>>(p, half_mask<0>(m)), read_masked<Reg<S>>(p + W / 2, half_mask<1>(m))};
  else if constexpr (sizeof(S) == 4) return {read_masked<Reg<S>>(p, m.reg)};
  else if constexpr (maskable<S>) return decode<S>(read_masked<Packed<Element<S>>>(p, m.reg));
#endif
  return fold_and(m) ? load(p) : load_by_lane(p, [](int i) { return i; }, m);
}

template <class S> NPU_INLINE void store(S* p, Vec<Value<S>> v, Vec<bool> m) {
  using namespace simd;
#ifdef NPU_AVX
  if constexpr (sizeof(S) == 8)
    write_masked(p, v.low, half_mask<0>(m)), write_masked(p + W / 2, v.high, half_mask<1>(m));
  else if constexpr (sizeof(S) == 4) write_masked(p, v.reg, m.reg);
  else if constexpr (maskable<S>) write_masked(p, encode<S>(v), m.reg);
  else
#endif
    fold_and(m) ? store(p, v) : store_strided(p, 1, v, m);
}

template <class S> NPU_INLINE Vec<Value<S>> load(const S* p, int n) {
  return __builtin_constant_p(n) && n == W ? load(p) : load(p, first_lanes(n));
}
template <class S> NPU_INLINE void store(S* p, Vec<Value<S>> v, int n) {
  __builtin_constant_p(n) && n == W ? store(p, v) : store(p, v, first_lanes(n));
}

// A gather that was prepared once for many rows. Every lane names an element that one of the wanted lanes names.
struct Shuffle {
  Vec<i32> places;        // from `first`
  Vec<bool> low, high;    // which of the two vectors' worth of elements from `first` on lie among those wanted
  i64 first, span;  // a span of 0 stands for W elements in order
  simd::Lanes<i64> offsets;
};

// At least one lane must be on.
inline __attribute__((noinline)) Shuffle shuffle_of(const Vec<i64>& wanted, const Vec<bool>& m) {
  const Vec<i64> offsets = op_where(m, wanted, splat(lane(wanted, __builtin_ctz(lane_bits(m)))));
  const i64 first = fold_minimum(offsets), span = fold_maximum(offsets) - first + 1;
  const int low = span < W ? span : W, high = span < 2 * W ? span - low : W;
  const bool in_order = fold_and(op_eq(offsets, iota<i64>(first, 1)));
  return {op_cast<i32>(op_sub(offsets, splat(first))), first_lanes(low), first_lanes(high), first, in_order ? 0 : span,
          simd::bits_as<simd::Lanes<i64>>(offsets)};
}

namespace simd {

template <class S, int... I> NPU_INLINE auto load_listed(const S* p, const i64* offsets, Indices<I...>) {
  typedef Element<S> E;
  if constexpr (sizeof(S) >= 4) return Reg<S>{p[offsets[I]]...};
  else return Packed<E>{read<E>(p + offsets[I])...};
}

#ifdef NPU_AVX
// Lane i becomes lane places[i] % W.
template <class T> NPU_INLINE Vec<T> permute(Vec<T> v, Vec<i32> places) {
  Vec<T> out;
  asm("vpermps %2, %1, %0" : "=v"(out.reg) : "v"(places.reg), "v"(v.reg));
  return out;
}
#endif

}  // namespace simd

template <class S> NPU_INLINE Vec<Value<S>> gather(const S* p, const Shuffle& s) {
  using namespace simd;
  if (s.span == 0) return load(p + s.first);
#ifdef NPU_AVX
  if constexpr (maskable<S> && sizeof(Value<S>) == 4) {
    if (__builtin_expect(s.span <= 2 * W, 1)) {
      const Vec<Value<S>> low = permute(load(p + s.first, s.low), s.places);
      if (__builtin_expect(s.span <= W, 1)) return low;
      return op_where(op_lt(s.places, splat(W)), low, permute(load(p + s.first + W, s.high), s.places));
    }
  }
#endif
  const i64* offsets = s.offsets.at;
  if constexpr (sizeof(S) == 8)
    return {load_listed(p, offsets, UpTo<W / 2>()), load_listed(p, offsets + W / 2, UpTo<W / 2>())};
  else if constexpr (sizeof(S) == 4) return {load_listed(p, offsets, UpTo<W>())};
  else return decode<S>(load_listed(p, offsets, UpTo<W>()));
}

namespace simd {

// One round of a transposition: shuffles each row with the one Distance below it.
template <class Upper, class Lower, int Distance, class R> NPU_INLINE void mix_rows(R (&rows)[W]) {
  NPU_UNROLL for (int i = 0; i < W; i++) {
    if (i & Distance) continue;
    R a = rows[i], b = rows[i | Distance];
    rows[i] = shuffle<Upper, f32>(a, b);
    rows[i | Distance] = shuffle<Lower, f32>(a, b);
  }
}

// Transposes the 4 x 4 blocks within each 128 bits, and then moves the blocks.
template <class R> NPU_INLINE void transpose(R (&rows)[W]) {
  mix_rows<Zip<0, 4>, Zip<1, 4>, 2>(rows);
  mix_rows<Zip<0, 4>, Zip<1, 4>, 1>(rows);
  if constexpr (W > 4) mix_rows<Unzip<0, 4>, Unzip<1, 4>, 4 % W>(rows);
  if constexpr (W > 8) mix_rows<Unzip<0, 4>, Unzip<1, 4>, 8 % W>(rows);
}

template <class S> NPU_INLINE void load_square(const S* p, i64 stride, Vec<Value<S>>* out) {
  typedef Value<S> T;
  if constexpr (sizeof(T) == 8) {
    Reg<i32> low[W], high[W];
    NPU_UNROLL for (int i = 0; i < W; i++, p += stride) {
      Vec<T> row = load(p);
      low[i] = words<0>(row.low, row.high);
      high[i] = words<1>(row.low, row.high);
    }
    transpose(low);
    transpose(high);
    NPU_UNROLL for (int i = 0; i < W; i++)
      out[i] = {(Reg<T>)shuffle<Zip<0, W>, i32>(low[i], high[i]), (Reg<T>)shuffle<Zip<1, W>, i32>(low[i], high[i])};
  } else if constexpr (same<T, bool>) {
    Vec<i32> bytes[W];
    load_square((const u8*)p, stride, bytes);
    NPU_UNROLL for (int i = 0; i < W; i++) out[i] = op_cast<bool>(bytes[i]);
  } else {
    Reg<T> rows[W];
    NPU_UNROLL for (int i = 0; i < W; i++, p += stride) rows[i] = load(p).reg;
    transpose(rows);
    NPU_UNROLL for (int i = 0; i < W; i++) out[i] = {rows[i]};
  }
}

// Copies the corner of a matrix into a square of zeros.
template <class E> __attribute__((noinline)) void pad_square(const E* p, i64 stride, int rows, int cols, E* square) {
  for (int i = 0; i < W; i++) store(square + i * W, i < rows ? load(p + i * stride, cols) : splat(Value<E>(0)));
}

}  // namespace simd

// Lane r of out[c] is p[r * stride + c], or zero unless r < rows and c < cols.
template <class S> NPU_INLINE void load_transposed(const S* p, i64 stride, int rows, int cols, Vec<Value<S>>* out) {
  S square[W * W];
  if (__builtin_expect(rows < W || cols < W, 0)) {
    simd::pad_square(p, stride, rows, cols, square);
    p = square;
    stride = W;
  }
  simd::load_square(p, stride, out);
}

}  // namespace npu
#endif
