// Grouped matmul: one call of the matmul routine for each group that has work.
namespace npu {
namespace {

// Where one group's product goes.
struct Destination {
  Element element;
  const void* data;
  i64 row_stride, column_stride;
};

template <class T>
T* writable(const T* pointer) {
  return const_cast<T*>(pointer);
}

void deliver(const void* closure, i64, i64 m0, i64 m1, i64 n0, i64 n1, const f32* tile, i64 ld) {
  const Destination& to = *static_cast<const Destination*>(closure);
  with_element(to.element, to.data, [&](auto* typed) {
    for (i64 m = m0; m < m1; ++m, tile += ld) {
      auto* row = writable(typed) + m * to.row_stride;
      if (to.column_stride == 1) store_run(row + n0, tile, n1 - n0);
      else for (i64 n = n0; n < n1; ++n) put(row + n * to.column_stride, tile[n - n0]);
    }
  });
}

i64 entry(const GroupedMatmul& p, i64 group) {
  const i64 place = group * p.groups_stride;
  return p.groups_are_wide ? static_cast<const i64*>(p.groups)[place] : static_cast<const i32*>(p.groups)[place];
}

void multiply_group(Context& ctx, const GroupedMatmul& p, i64 group) {
  i64 row = 0, rows = p.m, k0 = 0, depth = p.k, left = 0, right = 0, result = group;
  if (p.grouping == GroupedMatmul::kChoices) {
    left = group, right = entry(p, group);
  } else {
    const i64 begin = group ? entry(p, group - 1) : 0, end = group < p.count ? entry(p, group) : p.m;
    if (p.grouping == GroupedMatmul::kDepth) k0 = begin, depth = end - begin;
    else row = begin, rows = end - begin, result = 0, right = group;
    if (group == p.count) depth = right = 0;
  }
  const i64 size = size_of(p.element);
  const void* out = shifted(p.out, (result * p.out_batch + row * p.out_m) * size_of(p.out_element));
  const Destination to{p.out_element, out, p.out_m, p.out_n};
  Matmul part{p.element, 1, rows, p.n, depth};
  part.a = shifted(p.a, (left * p.a_batch + row * p.a_m + k0 * p.a_k) * size), part.a_m = p.a_m, part.a_k = p.a_k;
  part.b = shifted(p.b, (right * p.b_batch + k0 * p.b_k) * size), part.b_k = p.b_k, part.b_n = p.b_n;
  part.epilogue = deliver, part.closure = &to;
  npu_matmul(ctx, part);
}

}  // namespace

void npu_grouped_matmul(Context& ctx, const GroupedMatmul& p) {
  const bool cuts_rows = p.grouping == GroupedMatmul::kRows, chooses = p.grouping == GroupedMatmul::kChoices;
  for (i64 group = 0, begin = 0; group < p.count && !chooses; begin = entry(p, group++)) {
    if (entry(p, group) < begin || entry(p, group) > (cuts_rows ? p.m : p.k)) return ctx.fail(p.fault);
  }
  // The rows past the last group are one more, of no depth, which makes them zero.
  const i64 groups = p.count + cuts_rows, busy = cuts_rows && p.m < p.count ? p.m + 1 : p.count;
  const double work = (double(p.m) * (chooses ? p.count : 1) + 4 * busy) * p.n * p.k;
  if (threads_for(ctx, work / busy) >= (busy < ctx.threads ? busy : ctx.threads)) {
    for (i64 group = 0; group < groups; ++group) multiply_group(ctx, p, group);
    return;
  }
  // A group is too small to share, so each thread takes whole ones.
  share_tasks(ctx, groups, threads_for(ctx, work), [&](Tasks tasks) {
    Context alone{ctx.services, 1, 0};
    for (i64 group; (group = tasks.next()) >= 0;) multiply_group(alone, p, group);
    if (alone.fault) ctx.fail(alone.fault);
  });
}

}  // namespace npu
