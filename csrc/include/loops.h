// What generated kernels build their loops from.
#ifndef NPU_LOOPS_H
#define NPU_LOOPS_H

extern "C" long time(long*) noexcept;

#define NPU_LAMBDA __attribute__((always_inline))
#define NPU_KERNEL extern "C"

namespace npu {

// Which lanes of a step count. A loop body is compiled once for each.
struct Whole {
  static constexpr int count = W;
  NPU_INLINE Vec<bool> mask() const { return splat(true); }
};
struct Tail {
  int count;
  NPU_INLINE Vec<bool> mask() const { return first_lanes(count); }
};

template <class S> NPU_INLINE Value<S> get_if(bool wanted, const S* p) { return wanted ? get(p) : Value<S>(); }
template <class S> NPU_INLINE auto load(const S* p, Whole) { return load(p); }
template <class S> NPU_INLINE auto load(const S* p, Tail lanes) { return load(p, lanes.count); }
template <class S, class V> NPU_INLINE void store(S* p, V v, Whole) { store(p, v); }
template <class S, class V> NPU_INLINE void store(S* p, V v, Tail lanes) { store(p, v, lanes.count); }
template <class V> NPU_INLINE V within(Whole, V inside, V) { return inside; }
template <class V> NPU_INLINE V within(Tail lanes, V inside, V outside) { return op_where(lanes.mask(), inside, outside); }

// Calls step(i, lanes, slot) over [begin, end), a vector at a time. Successive steps take turns over `Slots` slots,
// so that a reduction can keep that many chains of dependent instructions going.
template <int Slots, bool Ragged, class Step> NPU_INLINE void sweep(i64 begin, i64 end, Step step) {
  i64 i = begin;
  if constexpr (Slots > 1) {
    for (; i + Slots * W <= end; i += Slots * W) {
      NPU_UNROLL for (int slot = 0; slot < Slots; ++slot) step(i + slot * W, Whole{}, slot);
    }
  }
  for (; i + W <= end; i += W) step(i, Whole{}, 0);
  if constexpr (Ragged) {
    if (i < end) step(i, Tail{int(end - i)}, 0);
  }
}

// As `sweep`, over at least one vector. The last step overlaps the one before, since a masked store can be slow.
template <class Step> NPU_INLINE void sweep_overlapping(i64 begin, i64 end, Step step) {
  for (i64 i = begin; i + W < end; i += W) step(i, Whole{}, 0);
  step(end - W, Whole{}, 0);
}

// The positions of `count` vectors that follow each other.
template <int Count> struct Steps {
  static constexpr int count = Count;
  i64 first;
  NPU_INLINE i64 operator[](int k) const { return first + k * W; }
};

// Unrolls `sweep` and interleaves its steps, for a long dependence chain: step(steps, lanes) does each statement for
// several vectors before the next. The reorder window is too short to overlap whole steps, and a load that merely
// shares the low bits of its address with the store before it (4K aliasing) would wait for all of that chain.
template <bool Ragged, class Step> NPU_INLINE void interleave(i64 begin, i64 end, Step step) {
  i64 i = begin;
  for (; i + 4 * W <= end; i += 4 * W) step(Steps<4>{i}, Whole{});
  for (; i + W <= end; i += W) step(Steps<1>{i}, Whole{});
  if constexpr (Ragged) {
    if (i < end) step(Steps<1>{i}, Tail{int(end - i)});
  }
}
#define NPU_EACH NPU_UNROLL for (int k = 0; k < steps.count; ++k)
template <class T> T by_value(T);
#define NPU_LET(name, ...)                           \
  decltype(by_value(__VA_ARGS__)) name[steps.count]; \
  NPU_EACH name[k] = __VA_ARGS__

// Uses non-temporal stores for a result too large for the last-level cache, which saves reading each line first.
struct NonTemporal {
  const bool on;

  // `bytes` is what a cache must hold to be of use. `strides` are the result's, or-ed together.
  NPU_INLINE NonTemporal(Context& ctx, i64 bytes, i64 strides)
      : on(ctx.services->cache_bytes && bytes >= ctx.services->cache_bytes && strides % W == 0) {}

  template <class S, class V> NPU_INLINE void store(S* p, V v, Tail lanes) const { npu::store(p, v, lanes); }
  template <class S, class V> NPU_INLINE void store(S* p, V v, Whole) const {
#ifdef NPU_AVX
    auto write = [](void* to, auto reg) NPU_LAMBDA { asm("vmovntps %1, %0" : "=m"(*(decltype(reg)*)to) : "v"(reg)); };
    if (on && u64(p) % (W * sizeof(S)) == 0) {
      if constexpr (sizeof(S) == 8) return write(p, v.low), write(p + W / 2, v.high);
      else if constexpr (sizeof(S) == 4) return write(p, v.reg);
      else return write(p, simd::encode<S>(v));
    }
#endif
    npu::store(p, v);
  }

#ifdef NPU_AVX
  NPU_INLINE ~NonTemporal() {
    if (on) asm volatile("sfence" ::: "memory");
  }
#endif
};

template <class T> NPU_INLINE T checked(Context& ctx, int fault, T value, bool holds, T harmless) {
  if (__builtin_expect(holds, true)) return value;
  ctx.fail(fault);
  return harmless;
}

template <class V, class Lanes>
NPU_INLINE V checked(Context& ctx, int fault, V value, Vec<bool> holds, V harmless, Lanes lanes) {
  if (__builtin_expect(any(op_and(op_not(holds), lanes.mask())), false)) ctx.fail(fault);
  return op_where(holds, value, harmless);
}

NPU_INLINE constexpr i64 least(i64 a, i64 b) { return a < b ? a : b; }
NPU_INLINE constexpr i64 most(i64 a, i64 b) { return a > b ? a : b; }
NPU_INLINE i64 vectors(i64 elements) { return (elements + W - 1) / W; }

// A reduction that is split over threads keeps this many partial results at most.
constexpr int kMaxShares = 128;
// The most rows that take each sweep together.
constexpr int kMaxGroup = 8;

// Steps a coordinate, and tells whether the next one up must step too.
NPU_INLINE bool wraps(i64& coordinate, i64 size) {
  if (++coordinate < size) return false;
  coordinate = 0;
  return true;
}

// Calls step(row) for the eight rows from `top` on, or for those before `stop`.
template <bool Unrolled, class Step> NPU_INLINE void eight_rows(i64 top, i64 stop, Step step) {
  if (Unrolled && top + 8 <= stop) {
    NPU_UNROLL for (int k = 0; k < 8; ++k) step(top + k);
  } else {
    for (i64 row = top; row < least(top + 8, stop); ++row) step(row);
  }
}

// Starts to fetch a line into the second cache, which can await more of them at once than the first.
NPU_INLINE void prefetch_far(const void* p) { __builtin_prefetch(p, 0, 2); }

// Starts to fetch a row that is needed soon, of a tensor of so many bytes. The processor finds the rest of a long one.
template <class S> NPU_INLINE void prefetch_row(const S* p, i64 length, i64 tensor_bytes) {
  const char* const row = reinterpret_cast<const char*>(p);
  const i64 bytes = least(length * i64(sizeof(S)), 512);
  if (tensor_bytes > 8 << 20) {
    for (i64 offset = 0; offset < bytes; offset += 64) prefetch_far(row + offset);
    prefetch_far(row + bytes - 1);
  } else {
    for (i64 offset = 0; offset < bytes; offset += 64) __builtin_prefetch(row + offset);
    __builtin_prefetch(row + bytes - 1);
  }
}

// An `Epilogue` or a `ScoreMod` that calls the lambda that is its closure.
template <class Lambda, class Element = const f32>
void through(const void* closure, i64 batch, i64 m0, i64 m1, i64 n0, i64 n1, Element* tile, i64 ld) {
  (*static_cast<const Lambda*>(closure))(batch, m0, m1, n0, n1, tile, ld);
}

// Lets Ctrl-C end a loop: about once a second, Python's signal handlers run.
class Interrupts {
 public:
  NPU_INLINE bool pending(Context& ctx) { return time(nullptr) != second_ && poll(ctx); }

 private:
  long second_ = time(nullptr);

  __attribute__((noinline)) bool poll(Context& ctx) {
    second_ = time(nullptr);
    Services& s = *ctx.services;
    int state = s.lock_python();
    bool raised = s.run_signal_handlers() != 0;
    if (raised) s.fetch_exception(&s.exception[0], &s.exception[1], &s.exception[2]);
    s.unlock_python(state);
    return raised;
  }
};

}  // namespace npu

using namespace npu;
#endif
