// Shares a scatter among threads by destination, so that it needs no atomics and each row gets its updates in order.
#ifndef NPU_SCATTER_H
#define NPU_SCATTER_H

namespace npu {

constexpr i64 kRowsAhead = 8;  // that a scatter prefetches
constexpr i64 kList = 1024;     // updates that are applied at a time

// Cuts the destination's rows into ranges of equal length.
struct Buckets {
  static constexpr i64 kMost = 1024;
  static constexpr i64 kBytes = 256 << 10;  // of destination in one, which so stays in a core's cache
  u64 count, scale;

  Buckets(i64 count, i64 rows) : count(count), scale((u64(count) << 32) / most(rows, 1)) {}
  NPU_INLINE u32 of(i64 row) const { return least(u64(row) * scale >> 32, count - 1); }
};

// Lists the updates [begin, end) in `order` by bucket, keeping their order within each. A counting sort.
inline void sort_by_bucket(const u16* bucket, u32 begin, u32 end, i64 buckets, u32* __restrict starts, u32* order) {
  u32 next[Buckets::kMost];
  for (i64 b = 0; b < buckets; ++b) next[b] = 0;
  for (u32 k = begin; k < end; ++k) ++next[bucket[k]];
  starts[0] = begin;
  for (i64 b = 0; b < buckets; ++b) starts[b + 1] = starts[b] + next[b], next[b] = starts[b];
  for (u32 k = begin; k < end; ++k) order[next[bucket[k]]++] = k;
}

// Each thread reads every index, and keeps the updates whose rows it owns.
template <class Pick, class Apply>
inline void filter_and_apply(Context& ctx, i64 threads, i64 updates, i64 rows, Pick pick, Apply apply) {
  on_threads(ctx, threads, [&](int thread, int threads) {
    const u64 low = rows * thread / threads;
    const u64 width = thread + 1 == threads ? u64(1) << 62 : rows * (thread + 1) / threads - low;
    u32 list[kList];
    for (i64 k = 0; threads == 1 && k < least(kList, updates); ++k) list[k] = k;
    for (i64 base = 0; base < updates; base += kList) {
      const i64 end = least(base + kList, updates);
      i64 listed = threads == 1 ? end - base : 0;
      if (threads > 1) pick(base, end, [&](i64 k, u64 row) NPU_LAMBDA { list[listed] = k - base, listed += row - low < width; });
      apply(base, list, listed, false);
    }
  });
}

// Each thread sorts a share of the updates, and then applies all that fall into its own buckets.
template <class Pick, class Apply>
inline void sort_and_apply(Context& ctx, i64 threads, i64 updates, const Buckets buckets, Pick pick, Apply apply) {
  constexpr i64 kRound = 1 << 20;
  const i64 longest = least(updates, kRound), pitch = (buckets.count + 16) / 16 * 16;
  Scratch scratch(ctx, threads * pitch * 4 + longest * 6);
  if (!scratch.data) return;
  u32* const starts = reinterpret_cast<u32*>(scratch.data);
  u32* const order = starts + threads * pitch;
  u16* const bucket = reinterpret_cast<u16*>(order + longest);
  for (i64 base = 0; base < updates; base += kRound) {
    const i64 count = least(kRound, updates - base);
    parallel(ctx, threads, threads, [&](i64 first, i64 stop) {
      for (i64 share = first; share < stop; ++share) {
        const i64 begin = count * share / threads, end = count * (share + 1) / threads;
        pick(base + begin, base + end, [=](i64 k, i64 row) NPU_LAMBDA { bucket[k - base] = buckets.of(row); });
        sort_by_bucket(bucket, begin, end, buckets.count, starts + share * pitch, order);
      }
    });
    parallel(ctx, buckets.count, threads, [&](i64 first, i64 stop) {
      u32 list[kList];  // many threads make short pieces, and `apply` prefetches only within a list
      i64 listed = 0;
      for (i64 b = first; b < stop; ++b) {
        for (const u32* piece = starts + b; piece < starts + threads * pitch; piece += pitch) {
          for (i64 k = piece[0], length; k < piece[1]; k += length) {
            length = least(piece[1] - k, kList - listed);
            __builtin_memcpy(list + listed, order + k, length * 4);
            if ((listed += length) == kList) apply(base, list, listed, true), listed = 0;
          }
        }
      }
      apply(base, list, listed, true);
    });
  }
}

// Runs the updates [0, updates) of a destination of `rows` rows. pick(begin, end, note) calls note(update, row) for
// some of them, and apply(base, list, count, sparse) makes those numbered base + list[k], which if `sparse` lie far apart.
template <class Pick, class Apply>
inline void by_destination(Context& ctx, i64 wanted, i64 updates, i64 rows, i64 row_bytes, Pick pick, Apply apply) {
  const i64 threads = most(least(least(wanted, ctx.threads), least(rows, Buckets::kMost)), 1);
  // Sorting costs about eight readings of an index. It also pays where a row would leave the caches between updates.
  const bool spills = updates >= 2 * rows && rows * row_bytes > threads * (4 << 20);
  if (threads <= 8 && !spills) return filter_and_apply(ctx, threads, updates, rows, pick, apply);
  const i64 each = spills ? least(rows * row_bytes / Buckets::kBytes, Buckets::kMost) / threads : 1;
  sort_and_apply(ctx, threads, updates, Buckets(threads * each, rows), pick, apply);
}

}  // namespace npu
#endif
