// Convolution of channels-last images: as a matmul over patches, or channel by channel.
//
// An output is computed from its own window alone. Schemes that share sums between windows, as Winograd's does, turn
// an infinity into NaN, and let a huge masked pixel swamp its neighbours.
namespace npu {
namespace {

struct Pixel {
  i64 image, row, column;

  Pixel(i64 index, i64 height, i64 width)
      : image(index / width / height), row(index / width % height), column(index % width) {}

  void next_row(i64 height) {
    column = 0;
    if (++row == height) row = 0, ++image;
  }
};

inline Sink sink_of(const Convolution& p) {
  return {p.epilogue, p.closure, p.images * p.out_height * p.out_width, p.out_channels, p.touched};
}

inline Lookahead lookahead_of(const Right& weights, i64 rows, i64 depth) {
  Lookahead next;
  add_panel(next, weights, depth);
  next.pace(rows, kPanel, depth);
  return next;
}

// Both write whole vectors, so what follows `to + count` is overwritten and must be filled afterwards.
NPU_INLINE void copy_run(f32* to, const f32* from, i64 count) {
  i64 i = 0;
  for (; i + W <= count; i += W) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i));
}

NPU_INLINE void zero_run(f32* to, i64 count) {
  for (i64 i = 0; i < count; i += W) store(to + i, Floats{});
}

// Writes elements [k0, k1) of the patches of output pixels [m0, m1), a row for each.
NPU_OUTLINE void gather_patches(const Convolution p, i64 m0, i64 m1, i64 k0, i64 k1, f32* to, i64 ld) {
  // A run is contiguous in the input: a whole row of the kernel where pixels are adjacent, or else one tap.
  const bool adjacent = p.dilation_w == 1 && p.input_w == p.channels;
  const i64 taps = adjacent ? p.kernel_w : 1, length = taps * p.channels;
  const Pixel first(m0, p.out_height, p.out_width);
  for (i64 start = k0 / length * length; start < k1; start += length) {
    const i64 tap = start / p.channels, begin = most(k0, start) - start, end = least(k1 - start, length);
    const i64 down = tap / p.kernel_w * p.dilation_h - p.pad_h, across = tap % p.kernel_w * p.dilation_w - p.pad_w;
    Pixel pixel = first;
    f32* row = to + start - k0;
    const i64 step = p.stride_w * p.input_w;
    for (i64 left = m1 - m0; left > 0; pixel.next_row(p.out_height)) {
      const i64 count = least(left, p.out_width - pixel.column), y = pixel.row * p.stride_h + down;
      const i64 last_inside = y >= 0 && y < p.height ? p.width - taps : -1;
      i64 x = pixel.column * p.stride_w + across;
      const f32* from = p.input + pixel.image * p.input_image + y * p.input_h + x * p.input_w;
      for (f32* const stop = row + count * ld; row < stop; row += ld, x += p.stride_w, from += step) {
        if (__builtin_expect(x >= 0 && x <= last_inside, 1)) {
          copy_run(row + begin, from + begin, end - begin);
          continue;
        }
        zero_run(row + begin, end - begin);
        const i64 low = most(begin, -x * p.channels), high = least(end, (p.width - x) * p.channels);
        if (y >= 0 && y < p.height && low < high) copy_run(row + low, from + low, high - low);
      }
      left -= count;
    }
  }
}

inline void convolve_directly(Context& ctx, const Convolution& p) {
  const Sink sink = sink_of(p);
  const i64 k = p.kernel_h * p.kernel_w * p.channels, depth = even_part(k, kDepth, kStrip), lda = spread_out(depth + W);
  const bool in_place = p.kernel_h * p.kernel_w * p.stride_h * p.stride_w == 1 && p.pad_h == 0 && p.pad_w == 0 &&
                        p.input_h == p.width * p.input_w && (p.images == 1 || p.input_image == p.height * p.input_h);
  const i64 threads = threads_for(ctx, double(sink.m + 4) * sink.n * k);
  const bool resident = k * sink.n <= kResident && sink.n <= 1024;
  const Blocks blocks(1, sink.m, sink.n, resident ? resident_rows(sink.n) : 144,
                      resident   ? 1024
                      : in_place ? 128
                                 : 512,
                      threads);
  parallel(ctx, blocks.count, threads, [&](i64 begin, i64 end) {
    const i64 ld = spread_out(blocks.columns);
    Scratch scratch(ctx, blocks.rows * (ld + (in_place ? 0 : lda)) * 4);
    if (!scratch.data) return;
    f32* const c = reinterpret_cast<f32*>(scratch.data);
    f32* const patches = c + blocks.rows * ld;
    for (i64 index = begin; index < end; ++index) {
      const Blocks::Block block = blocks[index];
      if (k == 0) __builtin_memset(c, 0, blocks.rows * ld * 4);
      const i64 rows = block.m1 - block.m0;
      Lookahead next;
      if (resident && k > 0 && blocks.across == 1) {
        sink.announce(next, 0, block.m0, block.m1);
        if (in_place) next.add(p.input + block.m1 * p.input_w, rows * p.input_w * 4);
        next.pace(rows, sink.n, k);
      }
      for (i64 k0 = 0; k0 < k; k0 += depth) {
        const i64 k1 = least(k, k0 + depth);
        if (!in_place) gather_patches(p, block.m0, block.m1, k0, k1, patches, lda);
        const Left a =
            in_place ? Left{p.input + block.m0 * p.input_w + k0, p.input_w * 4, 4} : Left{patches, lda * 4, 4};
        for (i64 n = block.n0; n < block.n1; n += kPanel) {
          if (!resident) {
            const Position then = following(block, k1, k0, n, k, sink.n);
            next = lookahead_of(packed_panel(p.weight, k, then.k, then.n), rows, depth);
          }
          multiply({a, packed_panel(p.weight, k, k0, n), c + n - block.n0, ld, k1 - k0, k0 > 0}, rows,
                   ceil_div(least(kPanel, block.n1 - n), kStrip), &next);
        }
      }
      sink(0, block.m0, block.m1, block.n0, block.n1, c, ld);
    }
  });
}

constexpr int kPixels = 8;  // that a depthwise pass sums together

// Sums one vector of channels, from c on, for kPixels neighbours in an output row. It takes a row of the kernel `Taps`
// at a time, and loads each input once for all of those. With one tap, any stride and dilation will do.
template <int Taps, int Stride, class Lanes>
NPU_INLINE void sum_taps(const Convolution& p, const Pixel& pixel, i64 c, f32* to, i64 ld, Lanes lanes) {
  Floats sums[kPixels];
  NPU_UNROLL for (int i = 0; i < kPixels; ++i) sums[i] = Floats{};
  const f32* weights = p.weight + (c & -kStrip) * packed_rows(p.kernel_h * p.kernel_w) + (c & (kStrip - 1));
  const i64 apart = Taps == 1 ? p.stride_w : 1, step = apart * p.input_w, left = pixel.column * p.stride_w - p.pad_w;
  const u64 width = p.width;
  for (i64 down = 0, y = pixel.row * p.stride_h - p.pad_h; down < p.kernel_h; ++down, y += p.dilation_h) {
    if (u64(y) >= u64(p.height)) continue;
    for (i64 across = 0; across < p.kernel_w; across += Taps) {
      Floats taps[Taps];
      NPU_UNROLL for (int t = 0; t < Taps; ++t) taps[t] = load(weights + (down * p.kernel_w + across + t) * kStrip);
      i64 x = left + across * p.dilation_w;
      const f32* at = p.input + pixel.image * p.input_image + y * p.input_h + x * p.input_w + c;
      _Pragma("GCC unroll 32") for (int j = 0; j < (kPixels - 1) * Stride + Taps; ++j, x += apart, at += step) {
        asm("" : "+r"(at), "+r"(x));  // or each input gets an address of its own, more than there are registers
        if (__builtin_expect(u64(x) >= width, 0)) continue;
        const Floats input = load(at, lanes);
        NPU_UNROLL for (int t = 0; t < Taps; ++t) {
          const int i = (j - t) / Stride;
          if (j >= t && (j - t) % Stride == 0 && i < kPixels) sums[i] = multiply_add(input, taps[t], sums[i]);
        }
      }
    }
  }
  NPU_UNROLL for (int i = 0; i < kPixels; ++i) store(to + i * ld, sums[i]);
}

// Sums the channels [c0, c1) of at least `count` pixels of a row, into a tile.
template <int Taps, int Stride>
NPU_OUTLINE void sum_pixels(const Convolution p, Pixel pixel, i64 count, i64 c0, i64 c1, f32* tile, i64 ld) {
  for (; count > 0; count -= kPixels, pixel.column += kPixels, tile += kPixels * ld) {
    i64 c = c0;
    for (; c + W <= c1; c += W) sum_taps<Taps, Stride>(p, pixel, c, tile + c - c0, ld, Whole{});
    if (c < c1) sum_taps<Taps, Stride>(p, pixel, c, tile + c - c0, ld, Tail{int(c1 - c)});
  }
}

inline auto pixel_summer(const Convolution& p) {
  const auto fits = [&](i64 taps, i64 stride) {
    return p.dilation_w == 1 && p.stride_w == stride && p.kernel_w % taps == 0;
  };
  return fits(7, 1)   ? sum_pixels<7, 1>
         : fits(5, 1) ? sum_pixels<5, 1>
         : fits(3, 1) ? sum_pixels<3, 1>
         : fits(3, 2) ? sum_pixels<3, 2>
                      : sum_pixels<1, 1>;
}

// A block is some channels of a run of pixels in one output row.
inline void convolve_depthwise(Context& ctx, const Convolution& p) {
  const Sink sink = sink_of(p);
  const auto sum = pixel_summer(p);
  const i64 channels = even_part(sink.n, 256, kStrip), ld = spread_out(channels), across = ceil_div(sink.n, channels);
  const i64 pixels = even_part(p.out_width, kPixels * (288 / ld), kPixels), runs = ceil_div(p.out_width, pixels);
  const i64 threads = threads_for(ctx, 4.0 * sink.m * sink.n * p.kernel_h * p.kernel_w);
  parallel(ctx, p.images * p.out_height * runs * across, threads, [&](i64 begin, i64 end) {
    Scratch scratch(ctx, pixels * ld * 4);
    if (!scratch.data) return;
    f32* const tile = reinterpret_cast<f32*>(scratch.data);
    for (i64 index = begin; index < end; ++index) {
      const i64 c0 = index % across * channels, c1 = least(c0 + channels, sink.n);
      const i64 column = index / across % runs * pixels, count = least(pixels, p.out_width - column);
      const i64 m = index / across / runs * p.out_width + column;
      sum(p, Pixel(m, p.out_height, p.out_width), count, c0, c1, tile, ld);
      sink(0, m, m + count, c0, c1, tile, ld);
    }
  });
}

}  // namespace

void npu_convolution(Context& ctx, const Convolution& p) {
  if (p.images * p.out_height * p.out_width * p.out_channels == 0) return;
  if (p.method == Convolution::kDepthwise) convolve_depthwise(ctx, p);
  else convolve_directly(ctx, p);
}

}  // namespace npu
