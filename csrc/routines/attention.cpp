// Attention and its backward, block by block, with a running softmax.
//
// Scores are held transposed, [key, query], with a panel of queries along the lanes. Softmax then needs no fold
// across lanes, and K and V enter the products as they lie in memory. A few queries would leave most lanes idle,
// so they have a kernel of their own with keys along the lanes, which takes all the heads of a group at once.
// Keys that a whole block of queries cannot see are never read.
namespace npu {
namespace {

constexpr f32 kMinusInfinity = -__builtin_inff();
constexpr i64 kKeys = 192;  // in a block
constexpr i64 kFewQueries = 6;
constexpr i64 kLeastShare = 128;  // keys, where threads share those of one head
// A mask may spell "hidden" as the lowest finite number. That is as good as -inf beside a key with an ordinary one.
constexpr f32 kLowest = -3e38f, kOrdinary = -1e38f;

NPU_INLINE Floats larger(Floats a, Floats b) { return {a.reg < b.reg ? b.reg : a.reg}; }

// What to subtract from scores before exp: -inf - -inf would make NaN of a row that is masked so far.
NPU_INLINE Floats shift_for(Floats peak) { return op_where(op_eq(peak, splat(kMinusInfinity)), Floats{}, peak); }

inline Right panel(const f32* data, i64 ld = kPanel) { return {data, ld * 4, kStrip * 4}; }

// Hands out consecutive parts of one Scratch.
struct Carver {
  f32* next;
  f32* take(i64 words) { return (next += words) - words; }
};

// fp32 rows, either where the caller has them or in a copy.
struct Matrix {
  const f32* data;
  i64 ld;

  Left left() const { return {data, ld * 4, 4}; }
  Left transposed() const { return {data, 4, ld * 4}; }
};

template <class T>
NPU_INLINE T* writable(const T* data) { return const_cast<T*>(data); }

inline const char* row_of(const Heads& tensor, Element element, i64 batch, i64 head, i64 position) {
  return shifted(tensor.data,
                 (batch * tensor.batch + head * tensor.head + position * tensor.position) * size_of(element));
}

// The longest row of q, k and v, in whole strips.
inline i64 padded_features(const Attention& p) { return round_up(most(p.features, p.value_features), kStrip); }

// Writes fp32 rows, `padded_features` apart, to a tensor in its type.
NPU_OUTLINE void write_rows(const Attention& p, const Heads& tensor, i64 batch, i64 head, i64 position, const f32* from,
                            i64 rows) {
  const i64 features = p.value_features, stride = tensor.position, ld = padded_features(p);
  with_element(p.element, row_of(tensor, p.element, batch, head, position), [&](auto* typed) {
    for (i64 r = 0; r < rows; ++r) store_run(writable(typed) + r * stride, from + r * ld, features);
  });
}

// Whether some element is above a bound, or NaN.
template <class T>
NPU_INLINE bool exceeds(const T* from, i64 count, f32 bound) {
  i64 i = 0;
  for (; i + W <= count; i += W) {
    if (any(op_not(op_le(load(from + i), splat(bound))))) return true;
  }
  return i < count && any(op_and(first_lanes(count - i), op_not(op_le(load(from + i, count - i), splat(bound)))));
}

// Hands out the keys of a list of strips, in runs of neighbours that fit in a block.
class Runs {
 public:
  struct Run {
    i64 k0, keys;
  };

  Runs(const i32* strips, i64 count, i64 seen)
      : at_(strips), end_(strips + count), longest_(even_part(count, kKeys / kStrip, 1)), seen_(seen) {}

  // After the last, a run has no keys.
  Run next() {
    if (at_ == end_) return {0, 0};
    i64 length = 1;
    while (length < longest_ && at_ + length < end_ && at_[length] == at_[0] + length) ++length;
    const i64 k0 = i64(*at_) * kStrip;
    at_ += length;
    return {k0, least(length * kStrip, seen_ - k0)};
  }

 private:
  const i32 *at_, *end_;
  i64 longest_, seen_;
};

inline i64 strip_words(const Attention& p) { return round_up(ceil_div(p.keys, kStrip), kStrip); }

// The queries [q0, q1) of one head, or of a few that have the same keys. There are at most kPanel in all.
struct QueryBlock {
  QueryBlock(const Attention& problem, i64 batch, i64 head, i64 q0, i64 q1, i64 heads = 1)
      : p(problem),
        batch(batch),
        head(head),
        heads(heads),
        kv_head(head / (p.heads / p.kv_heads)),
        q0(q0),
        count(q1 - q0),
        strips(ceil_div(count, kStrip)),
        padded(padded_features(p)),
        seen(p.causal ? least(p.keys, q1) : p.keys) {}

  const Attention& p;
  const i64 batch, head, heads, kv_head, q0, count, strips;
  const i64 padded;
  const i64 seen;  // keys that the causal mask leaves to some query

  const char* at(const Heads& tensor, i64 which_head, i64 position, Element element) const {
    return row_of(tensor, element, batch, which_head, position);
  }

  // Rows count the queries of one head after another.
  f32& logsumexp(i64 row) const {
    return *reinterpret_cast<f32*>(writable(at(p.logsumexp, head + row / count, q0 + row % count, Element::kF32)));
  }

  i64 features_of(const Heads& tensor) const {
    return &tensor == &p.v || &tensor == &p.out ? p.value_features : p.features;
  }

  // Lists the strips of keys that some query sees, and returns how many there are.
  NPU_OUTLINE i64 find_strips(i32* found) const {
    const i64 all = ceil_div(seen, kStrip);
    const u8* visible = static_cast<const u8*>(p.blocks.visible.data);
    if (visible) {
      const Heads& table = p.blocks.visible;
      visible += batch * table.batch + head * table.head + q0 / p.blocks.queries * table.position;
    }
    i64 total = 0;
    for (i64 first = 0, step = visible ? p.blocks.keys / kStrip : all; first < all; first += step) {
      if (visible && !visible[first / step * p.blocks.stride]) continue;
      for (i64 strip = first; strip < least(all, first + step); ++strip) found[total++] = strip;
    }
    if (!p.mask.data || p.mask_key != 1) return total;
    with_element(p.mask_element, mask_at(head, 0), [&](auto* mask) { total = keep_unmasked(mask, found, total); });
    return total;
  }

  template <class T>
  i64 keep_unmasked(const T* mask, i32* found, i64 total) const {
    const i64 queries = p.mask.position || p.causal ? count : 1, rows = (p.mask.head ? heads : 1) * queries;
    const T* from[kPanel];
    f32 bounds[kPanel];  // up to which a row's keys are hidden
    for (i64 r = 0; r < rows; ++r) {
      from[r] = mask + r / queries * p.mask.head + r % queries * p.mask.position;
      const i64 keys = p.causal ? least(seen, q0 + r % queries + 1) : seen;
      bounds[r] = exceeds(from[r], keys, kOrdinary) ? kLowest : kMinusInfinity;
    }
    i64 kept = 0;
    for (i64 i = 0; i < total; ++i) {
      const i64 k0 = i64(found[i]) * kStrip, keys = least(kStrip, seen - k0);
      i64 r = rows;  // the last query usually sees most
      while (r > 0 && !exceeds(from[r - 1] + k0, keys, bounds[r - 1])) --r;
      if (r > 0) found[kept++] = found[i];
    }
    return kept;
  }

  void announce(Lookahead& next, const Heads& tensor, i64 which_head, i64 position, i64 rows) const {
    const i64 size = size_of(p.element);
    const char* first = at(tensor, which_head, position, p.element);
    next.add_rows(first, rows, tensor.position * size, features_of(tensor) * size);
  }

  // Copies this block's rows of a tensor to [row, padded].
  void stage_rows(f32* to, const Heads& tensor) const {
    for (i64 h = head; h < head + heads; ++h, to += count * padded)
      stage(to, padded, p.element, at(tensor, h, q0, p.element), tensor.position, 1, count, p.features);
  }

  // Copies them to [feature, kPanel].
  void stage_columns(f32* to, const Heads& tensor) const {
    stage(to, kPanel, p.element, at(tensor, head, q0, p.element), 1, tensor.position, p.features, count);
  }

  // Whether reading down a tensor's columns beats copying it first. Rows far apart crowd into a few cache sets,
  // which hurts where each line is read by many narrow tiles, or where they all meet in one set.
  bool reads_down(const Heads& tensor) const {
    return tensor.position <= 2 * padded || (W == kStrip && tensor.position % 512 != 0);
  }

  Matrix keys_of(const Heads& tensor, i64 k0, i64 keys, f32* buffer, bool in_place) const {
    const char* from = at(tensor, kv_head, k0, p.element);
    if (in_place && p.element == Element::kF32) return {reinterpret_cast<const f32*>(from), tensor.position};
    stage(buffer, padded, p.element, from, tensor.position, 1, keys, features_of(tensor));
    return {buffer, padded};
  }

  // Writes fp32 [feature, kPanel] to this block's rows of a tensor.
  void write_columns(const Heads& tensor, const f32* from, f32* buffer) const {
    stage_as(buffer, padded, from, 1, kPanel, count, p.value_features);
    write_rows(p, tensor, batch, head, q0, buffer, count);
  }

  // Scales the queries, or with `factors` the result.
  void scale_columns(f32* columns, const f32* factors) const {
    const i64 features = factors ? p.value_features : p.features;
    for (i64 c = 0; c < strips * kStrip; c += W) {
      const Floats factor = factors ? load(factors + c) : splat(f32(p.scale));
      for (f32 *at = columns + c, *end = at + features * kPanel; at < end; at += kPanel) store(at, load(at) * factor);
    }
  }

  // scores[key, query] for keys from k0 on, masked. `queries` are scaled columns.
  NPU_OUTLINE void score(f32* scores, const Matrix& k, const f32* queries, i64 k0, i64 keys, f32* buffer) const {
    Lookahead next;
    announce(next, p.v, kv_head, k0, keys);
    if (k0 == 0) announce(next, p.out, head, q0, count);
    multiply({k.left(), panel(queries), scores, kPanel, p.features, false}, keys, strips, &next);
    const i64 lanes = strips * kStrip;
    if (p.score_mod) {
      stage_as(buffer, kKeys, static_cast<const f32*>(scores), 1, kPanel, count, keys);
      modify(head, k0, keys, buffer);
      stage_as(scores, kPanel, static_cast<const f32*>(buffer), 1, kKeys, keys, count);
    }
    if (p.causal) {
      for (i64 j = most(0, q0 + 1 - k0); j < keys; ++j) {
        for (i64 c = 0, hidden = k0 + j - q0; c < hidden; c += W) {
          f32* at = scores + j * kPanel + c;
          store(at, op_where(first_lanes(least(W, hidden - c)), splat(kMinusInfinity), load(at)));
        }
      }
    }
    if (!p.mask.data) return;
    if (p.mask.position == 0) {
      stage(buffer, 0, p.mask_element, mask_at(head, k0), 0, p.mask_key, 1, keys);
      for (i64 j = 0; j < keys; ++j) {
        if (buffer[j] == 0) continue;
        for (i64 c = 0; c < lanes; c += W)
          store(scores + j * kPanel + c, load(scores + j * kPanel + c) + splat(buffer[j]));
      }
      return;
    }
    stage(buffer, kPanel, p.mask_element, mask_at(head, k0), p.mask_key, p.mask.position, keys, count);
    for (i64 j = 0; j < keys * kPanel; j += kPanel) {
      for (i64 c = j; c < j + lanes; c += W) store(scores + c, load(scores + c) + load(buffer + c));
    }
  }

  // Applies score_mod to one head's scores, [query, kKeys].
  void modify(i64 which_head, i64 k0, i64 keys, f32* scores) const {
    p.score_mod(p.closure, batch * p.heads + which_head, q0, q0 + count, k0, k0 + keys, scores, kKeys);
  }

  const char* mask_at(i64 which_head, i64 key) const {
    return at(p.mask, which_head, q0, p.mask_element) + key * p.mask_key * size_of(p.mask_element);
  }
};

// Turns a block of scores into weights, and brings the running peaks and totals up to date.
// `factors` become what earlier results must be multiplied by.
inline void weigh(f32* scores, i64 keys, i64 lanes, f32* peaks, f32* totals, f32* factors) {
  for (i64 c = 0; c < lanes; c += W) {
    f32* const end = scores + keys * kPanel;
    const Floats before = load(peaks + c);
    Floats peak = before, other = load(end - kPanel + c);
    for (const f32* at = scores + c; at + kPanel < end; at += 2 * kPanel) {
      peak = larger(peak, load(at)), other = larger(other, load(at + kPanel));
    }
    peak = larger(peak, other);
    const Floats shift = shift_for(peak), factor = op_exp(before - shift);
    Floats total{};
    for (f32* at = scores + c; at < end; at += kPanel) {
      const Floats weight = op_exp(load(at) - shift);
      store(at, weight);
      total = total + weight;
    }
    store(peaks + c, peak);
    store(factors + c, factor);
    store(totals + c, multiply_add(load(totals + c), factor, total));
  }
}

inline void write_logsumexp(const QueryBlock& block, i64 row, f32 peak, f32 total) {
  if (block.p.logsumexp.data) block.logsumexp(row) = total == 0 ? f32(block.p.empty_logsumexp) : peak + op_log(total);
}

// A thread's memory in the forward.
struct Workspace {
  f32 *queries, *out, *scores, *rows, *mask;
  i32* strips;

  static i64 words(const Attention& p) {
    return 2 * kPanel * padded_features(p) + kKeys * (2 * kPanel + padded_features(p)) + strip_words(p);
  }

  Workspace(const Attention& p, Carver memory)
      : queries(memory.take(padded_features(p) * kPanel)),
        out(memory.take(padded_features(p) * kPanel)),
        scores(memory.take(kKeys * kPanel)),
        rows(memory.take(kKeys * padded_features(p))),
        mask(memory.take(kKeys * kPanel)),
        strips(reinterpret_cast<i32*>(memory.next)) {}
};

inline void attend(const QueryBlock& block, const QueryBlock& after, const Workspace& space) {
  const Attention& p = block.p;
  alignas(64) f32 peaks[kPanel], totals[kPanel], factors[kPanel];
  for (i64 c = 0; c < kPanel; c += W) store(peaks + c, splat(kMinusInfinity)), store(totals + c, Floats{});
  block.stage_columns(space.queries, p.q);
  block.scale_columns(space.queries, nullptr);
  Runs runs(space.strips, block.find_strips(space.strips), block.seen);
  Runs::Run following = runs.next();
  if (following.keys == 0) __builtin_memset(space.out, 0, block.padded * kPanel * 4);
  for (bool add = false; following.keys > 0; add = true) {
    const auto [k0, keys] = following;
    following = runs.next();
    block.score(space.scores, block.keys_of(p.k, k0, keys, space.rows, true), space.queries, k0, keys, space.mask);
    weigh(space.scores, keys, block.strips * kStrip, peaks, totals, factors);
    if (add) block.scale_columns(space.out, factors);
    const Matrix v = block.keys_of(p.v, k0, keys, space.rows, block.reads_down(p.v));
    Lookahead next;
    if (following.keys > 0) {
      block.announce(next, p.k, block.kv_head, following.k0, following.keys);
    } else {
      after.announce(next, p.k, after.kv_head, 0, keys);
      after.announce(next, p.q, after.head, after.q0, after.count);
    }
    multiply({v.transposed(), panel(space.scores), space.out, kPanel, keys, add}, p.value_features, block.strips,
             &next);
  }
  for (i64 c = 0; c < kPanel; c += W) {
    const Floats total = load(totals + c), one = splat(1.0f);
    store(factors + c, op_div(one, op_where(op_eq(total, Floats{}), one, total)));
  }
  block.scale_columns(space.out, factors);
  block.write_columns(p.out, space.out, space.rows);
  for (i64 i = 0; i < block.count; ++i) write_logsumexp(block, i, peaks[i], totals[i]);
}

NPU_INLINE void scale_row(f32* row, i64 length, f32 factor) {
  for (i64 d = 0; d < length; d += W) store(row + d, load(row + d) * splat(factor));
}

// What some of the keys contribute to the rows of a block. `out` is [row, padded], and not yet divided by the totals.
struct Share {
  f32 peaks[kPanel], totals[kPanel];
  f32* out;

  void merge(const QueryBlock& block, const Share& other) {
    for (i64 r = 0; r < block.heads * block.count; ++r) {
      const Floats peak = larger(splat(peaks[r]), splat(other.peaks[r])), shift = shift_for(peak);
      const Floats mine = op_exp(splat(peaks[r]) - shift), theirs = op_exp(splat(other.peaks[r]) - shift);
      for (i64 d = r * block.padded; d < (r + 1) * block.padded; d += W)
        store(out + d, multiply_add(load(out + d), mine, load(other.out + d) * theirs));
      peaks[r] = lane(peak, 0), totals[r] = totals[r] * lane(mine, 0) + other.totals[r] * lane(theirs, 0);
    }
  }

  NPU_OUTLINE void finish(const QueryBlock& block) {
    for (i64 r = 0; r < block.heads * block.count; ++r) {
      if (totals[r] != 0) scale_row(out + r * block.padded, block.padded, 1 / totals[r]);
      write_logsumexp(block, r, peaks[r], totals[r]);
    }
    const f32* from = out;
    for (i64 head = block.head; head < block.head + block.heads; ++head, from += block.count * block.padded)
      write_rows(block.p, block.p.out, block.batch, head, 0, from, block.count);
  }
};

// Does for row r of a block of scores, [row, kKeys], what `weigh` does. Keys from `visible` on are hidden.
inline void weigh_row(f32* row, const f32* mask, i64 keys, i64 visible, i64 r, i64 padded, Share& share) {
  Floats highest = splat(share.peaks[r]), total{};
  for (i64 j = 0; j < keys; j += W) {
    Floats score = op_where(first_lanes(most(0, least(W, visible - j))), load(row + j), splat(kMinusInfinity));
    if (mask) score = score + load(mask + j);
    store(row + j, score);
    highest = larger(highest, score);
  }
  const f32 peak = fold_maximum(highest);
  const Floats shift = shift_for(splat(peak));
  for (i64 j = 0; j < keys; j += W) {
    const Floats weight = op_exp(load(row + j) - shift);
    store(row + j, weight);
    total = total + weight;
  }
  const f32 factor = lane(op_exp(splat(share.peaks[r]) - shift), 0);
  scale_row(share.out + r * padded, padded, factor);
  share.peaks[r] = peak, share.totals[r] = share.totals[r] * factor + fold_add(total);
}

// Attends with scores as [row, key].
NPU_OUTLINE void attend_few(const QueryBlock& block, Runs runs, const Workspace& space, Share& share) {
  const Attention& p = block.p;
  const i64 rows = block.heads * block.count, padded = block.padded, values = round_up(p.value_features, kStrip);
  for (i64 r = 0; r < rows; ++r) share.peaks[r] = kMinusInfinity, share.totals[r] = 0;
  __builtin_memset(share.out, 0, rows * padded * 4);
  block.stage_rows(space.queries, p.q);
  for (Runs::Run run; (run = runs.next()).keys > 0;) {
    const auto [k0, keys] = run;
    const Matrix k = block.keys_of(p.k, k0, keys, space.rows, true);
    multiply_rows(space.queries, padded, rows, k.data, k.ld, keys, p.features, space.scores, kKeys, false);
    for (i64 h = 0; h < block.heads; ++h) {
      f32* const scores = space.scores + h * block.count * kKeys;
      for (i64 i = 0; i < block.count; ++i) scale_row(scores + i * kKeys, keys, f32(p.scale));
      if (p.score_mod) block.modify(block.head + h, k0, keys, scores);
      if (p.mask.data && (h == 0 || p.mask.head != 0)) {
        const char* mask = block.mask_at(block.head + h, k0);
        stage(space.mask, kKeys, p.mask_element, mask, p.mask.position, p.mask_key, block.count, keys);
      }
      for (i64 i = 0; i < block.count; ++i) {
        weigh_row(scores + i * kKeys, p.mask.data ? space.mask + i * kKeys : nullptr, keys,
                  p.causal ? least(keys, i + 1 - k0) : keys, h * block.count + i, padded, share);
      }
    }
    const Matrix v = block.keys_of(p.v, k0, keys, space.rows, p.value_features == values);
    for (i64 d = 0; d < values; d += kPanel) {
      multiply({Matrix{space.scores, kKeys}.left(), panel(v.data + d, v.ld), share.out + d, padded, keys, true}, rows,
               least(kPanel, values - d) / kStrip);
    }
  }
}

inline i64 backward_words(const Attention& p) {
  return 5 * kPanel * padded_features(p) + kKeys * (2 * kPanel + 2 * padded_features(p)) + strip_words(p);
}

// Writes the block's gradient of q, and adds its share to those of k and v, which are fp32 [key, padded].
inline void attend_backward(const QueryBlock& block, const AttentionGradients& gradients, f32* k_sums, f32* v_sums,
                            Carver memory) {
  const Attention& p = block.p;
  const i64 padded = block.padded, lanes = block.strips * kStrip;
  f32* const q_rows = memory.take(kPanel * padded);
  f32* const q_columns = memory.take(kPanel * padded);
  f32* const upstream_rows = memory.take(kPanel * padded);
  f32* const upstream_columns = memory.take(kPanel * padded);
  f32* const q_sums = memory.take(kPanel * padded);
  f32* const weights = memory.take(kKeys * kPanel);
  f32* const slopes = memory.take(kKeys * kPanel);  // the gradient of the unscaled scores
  f32* const k_rows = memory.take(kKeys * padded);
  f32* const v_rows = memory.take(kKeys * padded);
  i32* const seen_strips = reinterpret_cast<i32*>(memory.next);
  block.stage_rows(q_rows, p.q);
  block.stage_columns(q_columns, p.q);
  block.scale_columns(q_columns, nullptr);
  block.stage_rows(upstream_rows, gradients.out);
  block.stage_columns(upstream_columns, gradients.out);

  // The weighted mean of each query's gradients of its weights is upstream . out.
  alignas(64) f32 means[kPanel] = {}, logsumexps[kPanel] = {};
  block.stage_rows(v_rows, p.out);
  for (i64 i = 0; i < block.count; ++i) {
    Floats sum{};
    for (i64 d = i * padded; d < (i + 1) * padded; d += W)
      sum = multiply_add(load(upstream_rows + d), load(v_rows + d), sum);
    means[i] = fold_add(sum), logsumexps[i] = block.logsumexp(i);
  }

  Runs runs(seen_strips, block.find_strips(seen_strips), block.seen);
  Runs::Run run = runs.next();
  if (run.keys == 0) __builtin_memset(q_sums, 0, padded * kPanel * 4);
  for (bool add = false; run.keys > 0; run = runs.next(), add = true) {
    const auto [k0, keys] = run;
    const Matrix k = block.keys_of(p.k, k0, keys, k_rows, block.reads_down(p.k)),
                 v = block.keys_of(p.v, k0, keys, v_rows, true);
    block.score(weights, k, q_columns, k0, keys, slopes);
    multiply({v.left(), panel(upstream_columns), slopes, kPanel, p.features, false}, keys, block.strips);
    const Floats scale = splat(f32(p.scale));
    for (i64 c = 0; c < lanes; c += W) {
      const Floats logsumexp = load(logsumexps + c), mean = load(means + c);
      for (i64 at = c; at < keys * kPanel; at += kPanel) {
        const Floats weight = op_exp(load(weights + at) - logsumexp);
        store(weights + at, weight);
        store(slopes + at, weight * (load(slopes + at) - mean) * scale);
      }
    }
    for (i64 d = 0; d < padded; d += kPanel) {
      const i64 strips = least(kPanel, padded - d) / kStrip, to = k0 * padded + d;
      multiply(
          {Matrix{weights, kPanel}.left(), panel(upstream_rows + d, padded), v_sums + to, padded, block.count, true},
          keys, strips);
      multiply({Matrix{slopes, kPanel}.left(), panel(q_rows + d, padded), k_sums + to, padded, block.count, true}, keys,
               strips);
    }
    multiply({k.transposed(), panel(slopes), q_sums, kPanel, keys, add}, p.features, block.strips);
  }
  block.write_columns(gradients.q, q_sums, k_rows);
}

// The threads that all queries are worth, if each head has this many keys to look at.
inline i64 threads_for_keys(const Context& ctx, const Attention& p, double keys) {
  return threads_for(ctx, double(p.batch) * p.heads * (p.queries + 4) * keys * (p.features + p.value_features));
}

// Calls visit(index, memory) for each index below `count`.
template <class Visit>
void for_each_task(Context& ctx, i64 threads, i64 count, i64 words, const Visit& visit) {
  share_tasks(ctx, count, threads, [&](Tasks tasks) {
    Scratch scratch(ctx, words * 4);
    if (!scratch.data) return;
    for (i64 index; (index = tasks.next()) >= 0;) visit(index, Carver{reinterpret_cast<f32*>(scratch.data)});
  });
}

// The most queries in a block, which must lie within one of the block mask's. Narrow ones keep more threads busy.
inline i64 block_queries(const Attention& p, i64 threads) {
  i64 queries = kPanel;
  while (queries > kStrip && p.batch * p.heads * ceil_div(p.queries, queries) < threads) queries /= 2;
  while (p.blocks.visible.data && p.blocks.queries % queries) queries -= kStrip;
  return queries;
}

// Blocks of queries are whole strips, and as even as that and the block mask allow.
inline QueryBlock query_block(const Attention& p, i64 size, i64 batch, i64 head, i64 index) {
  const i64 blocks = ceil_div(p.queries, size);
  const i64 strips = p.blocks.visible.data ? blocks * size / kStrip : ceil_div(p.queries, kStrip);
  return {p, batch, head, strips * index / blocks * kStrip, least(p.queries, strips * (index + 1) / blocks * kStrip)};
}

// Attends from a few queries. The masks are read first, so that threads go by the keys that are seen and not by the
// room in a cache. With fewer groups of heads than threads, the keys of each are shared out.
inline void decode(Context& ctx, const Attention& p) {
  const i64 group = p.heads / p.kv_heads, most_heads = p.blocks.visible.head ? 1 : kPanel / p.queries;
  const i64 parts = ceil_div(group, most_heads), per_batch = p.kv_heads * parts, blocks = p.batch * per_batch;
  const auto block_at = [&](i64 index) {
    const i64 first = index % per_batch / parts * group, part = index % parts;
    const i64 begin = group * part / parts, end = group * (part + 1) / parts;
    return QueryBlock(p, index / per_batch, first + begin, 0, p.queries, end - begin);
  };

  // Blocks under the same masks have one list: its length, and then its strips.
  const i64 alike = p.mask.head || p.blocks.visible.head ? 1 : per_batch;
  const i64 lists = blocks / alike, words = 1 + strip_words(p);
  Scratch found(ctx, lists * words * 4);
  if (!found.data) return;
  const auto list_of = [&](i64 index) { return reinterpret_cast<i32*>(found.data) + index / alike * words; };
  parallel(ctx, lists, threads_for(ctx, 4.0 * lists * p.keys), [&](i64 begin, i64 end) {
    for (i64 index = begin * alike; index < end * alike; index += alike)
      *list_of(index) = block_at(index).find_strips(list_of(index) + 1);
  });
  i64 strips = 0;
  for (i64 index = 0; index < blocks; index += alike) strips += *list_of(index);
  const i64 keys = strips * kStrip / lists, threads = threads_for_keys(ctx, p, keys);
  const i64 wanted = blocks % threads == 0 ? 1 : ceil_div(4 * threads, blocks);
  const i64 shares = most(1, least(wanted, keys / kLeastShare));

  const i64 out_bytes = ceil_div(group, parts) * p.queries * padded_features(p) * 4;
  const i64 share_bytes = round_up(sizeof(Share), 64) + out_bytes;
  Scratch kept(ctx, shares > 1 ? blocks * shares * share_bytes : 0);
  if (!kept.data) return;
  const auto share_at = [&](i64 index) { return reinterpret_cast<Share*>(kept.data + index * share_bytes); };
  for_each_task(ctx, threads, blocks * shares, Workspace::words(p), [&](i64 index, Carver memory) {
    const QueryBlock block = block_at(index / shares);
    const Workspace space(p, memory);
    const i32* list = list_of(index / shares);
    const i64 begin = *list * (index % shares) / shares, end = *list * (index % shares + 1) / shares;
    Share whole, &share = shares > 1 ? *share_at(index) : whole;
    share.out = shares > 1 ? reinterpret_cast<f32*>(kept.data + (index + 1) * share_bytes - out_bytes) : space.out;
    attend_few(block, Runs(list + 1 + begin, end - begin, block.seen), space, share);
    if (shares == 1) share.finish(block);
  });
  if (shares == 1 || ctx.fault) return;
  for (i64 index = 0; index < blocks; ++index) {
    Share& first = *share_at(index * shares);
    for (i64 other = 1; other < shares; ++other) first.merge(block_at(index), *share_at(index * shares + other));
    first.finish(block_at(index));
  }
}

}  // namespace

void npu_attention(Context& ctx, const Attention& p) {
  const i64 threads = threads_for_keys(ctx, p, p.keys), size = block_queries(p, threads);
  const i64 blocks = ceil_div(p.queries, size), count = p.batch * p.heads * blocks;
  if (count == 0) return;
  if (p.queries <= kFewQueries) return decode(ctx, p);
  // The last queries go first: under a causal mask they take longest.
  const auto task = [&](i64 index) {
    return query_block(p, size, index / blocks / p.heads, index / blocks % p.heads, blocks - 1 - index % blocks);
  };
  for_each_task(ctx, threads, count, Workspace::words(p),
                [&](i64 index, Carver memory) { attend(task(index), task(index + 1), Workspace(p, memory)); });
}

// With fewer heads of keys than threads, the queries of each are dealt into parts, whose sums are added at the end.
void npu_attention_backward(Context& ctx, const Attention& p, const AttentionGradients& gradients) {
  const i64 count = p.batch * p.kv_heads, padded = padded_features(p), sums = p.keys * padded;
  if (count == 0 || p.features == 0) return;
  const i64 threads = threads_for_keys(ctx, p, p.keys), size = block_queries(p, threads);
  const i64 group = p.heads / p.kv_heads, blocks = ceil_div(p.queries, size);
  const i64 parts = most(1, least(ceil_div(threads, count), group * blocks));
  const auto write = [&](i64 index, const f32* k_sums, i64 key, i64 keys) {
    write_rows(p, gradients.k, index / p.kv_heads, index % p.kv_heads, key, k_sums + key * padded, keys);
    write_rows(p, gradients.v, index / p.kv_heads, index % p.kv_heads, key, k_sums + sums + key * padded, keys);
  };
  Scratch kept(ctx, parts > 1 ? count * parts * 2 * sums * 4 : 0);
  if (!kept.data) return;
  const auto sums_of = [&](i64 task) { return reinterpret_cast<f32*>(kept.data) + task * 2 * sums; };
  const i64 words = backward_words(p) + (parts > 1 ? 0 : 2 * sums);
  for_each_task(ctx, threads, count * parts, words, [&](i64 task, Carver memory) {
    const i64 index = task / parts, first_head = index % p.kv_heads * group;
    f32* const k_sums = parts > 1 ? sums_of(task) : memory.take(2 * sums);
    __builtin_memset(k_sums, 0, 2 * sums * 4);
    for (i64 i = task % parts; i < group * blocks; i += parts) {
      const QueryBlock block = query_block(p, size, index / p.kv_heads, first_head + i / blocks, i % blocks);
      attend_backward(block, gradients, k_sums, k_sums + sums, memory);
    }
    if (parts == 1) write(index, k_sums, 0, p.keys);
  });
  if (parts == 1 || ctx.fault) return;
  parallel(ctx, count * p.keys, threads, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      f32* const first = sums_of(row / p.keys * parts);
      for (i64 half = 0; half < 2; ++half) {
        for (f32 *at = first + half * sums + row % p.keys * padded, *stop = at + padded; at < stop; at += W) {
          Floats total = load(at);
          for (i64 part = 1; part < parts; ++part) total = total + load(at + part * 2 * sums);
          store(at, total);
        }
      }
      write(row / p.keys, first, row % p.keys, 1);
    }
  });
}

}  // namespace npu
