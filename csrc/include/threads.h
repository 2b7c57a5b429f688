// How kernels share their work among threads. One parallel region of torch's OpenMP pool lasts for a whole native call.
#ifndef NPU_THREADS_H
#define NPU_THREADS_H

extern "C" int sched_yield() noexcept;
extern "C" int usleep(unsigned);

namespace npu {

constexpr int kMostThreads = 256;

// Waits a little longer each time: it spins, then lets other threads run, and then sleeps.
class Backoff {
 public:
  explicit Backoff(i64 spins) : left_(spins) {}

  void wait() {
    if (--left_ < -kYields) return void(usleep(50));
    if (left_ < 0) return void(sched_yield());
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

 private:
  static constexpr i64 kYields = 1000;
  i64 left_;
};

// The threads of one native call. They start with its first parallel loop, and between loops they wait for a notice.
// The region always has all the threads, since libgomp ends those that a smaller one leaves out.
class Team {
 public:
  typedef void (*Share)(const void* body, int share, int shares);

  Team() {}  // leaves the seats alone
  Team(const Team&) = delete;
  ~Team() {
    if (services_) dismiss();
  }

  // Each thread has a share of its own. The caller does its one, and then any that no thread has begun, so a thread
  // that is asleep or has lost its core holds nothing up.
  __attribute__((noinline)) void run(Context& ctx, int shares, Share share, const void* body) {
    if (!services_) gather(ctx);
    share_ = share, body_ = body, is_busy_ = true;
    const i64 round = announce(shares);
    share(body, 0, shares);
    for (int seat = 1; seat < shares; ++seat) serve(seat, round, shares);
    for (int seat = 1; seat < shares; ++seat) {
      for (Backoff idle(spins_); __atomic_load_n(&seats_[seat].state, __ATOMIC_ACQUIRE) <= 2 * round;) idle.wait();
    }
    is_busy_ = false;
  }

  bool is_busy() const { return is_busy_; }

 private:
  // A round's number times kRound, plus its shares. The number counts all shares so far. With none, the team is done.
  alignas(64) i64 notice_ = 0;
  Share share_;
  const void* body_;
  i64 spins_;
  alignas(64) Services* services_ = nullptr;
  bool is_busy_ = false;
  struct alignas(64) Seat {
    i64 state;  // twice the last round that was begun, and one more once it is done
  } seats_[kMostThreads];
  static constexpr i64 kRound = 2 * kMostThreads;

  i64 announce(int shares) {
    const i64 round = notice_ / kRound + (shares ? shares : 1);
    __atomic_store_n(&notice_, round * kRound + shares, __ATOMIC_RELEASE);
    return round;
  }

  void serve(int seat, i64 round, int shares) {
    i64 *const state = &seats_[seat].state, seen = __atomic_load_n(state, __ATOMIC_RELAXED);
    if (seen >= 2 * round) return;
    if (!__atomic_compare_exchange_n(state, &seen, 2 * round, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) return;
    share_(body_, seat, shares);
    __atomic_store_n(state, 2 * round + 1, __ATOMIC_RELEASE);
  }

  void gather(Context& ctx) {
    services_ = ctx.services;
    spins_ = ctx.threads <= services_->spinning_threads ? 100000 : 100;  // milliseconds, as in libgomp, or microseconds
    for (int seat = 1; seat < ctx.threads && seat < kMostThreads; ++seat) seats_[seat].state = 0;
    services_->start_region([](void* team) { static_cast<Team*>(team)->attend(); }, this, ctx.threads);
  }

  void attend() {
    const int seat = services_->thread_id();
    for (i64 seen = 0, notice;; seen = notice) {
      for (Backoff idle(spins_); (notice = __atomic_load_n(&notice_, __ATOMIC_ACQUIRE)) == seen;) idle.wait();
      const int shares = notice % kRound;
      if (!shares) return;
      if (seat < shares) serve(seat, notice / kRound, shares);
    }
  }

  __attribute__((noinline)) void dismiss() {
    announce(0);
    services_->end_region();
  }
};

// A loop inside a parallel one stays on its thread.
inline int shares_for(const Context& ctx, i64 wanted) {
  if (wanted <= 1 || !ctx.services->start_region || (ctx.team && ctx.team->is_busy())) return 1;
  const i64 most = ctx.threads < kMostThreads ? ctx.threads : kMostThreads;
  return wanted < most ? wanted : most;
}

// Runs body(share, shares) once for each of at most `wanted` shares. They must not wait for each other.
template <class Body>
inline void on_threads(Context& ctx, i64 wanted, const Body& body) {
  const int shares = shares_for(ctx, wanted);
  if (shares == 1) return body(0, 1);
  const Team::Share share = [](const void* raw, int which, int all) { (*static_cast<const Body*>(raw))(which, all); };
  if (ctx.team) ctx.team->run(ctx, shares, share, &body);
  else Team().run(ctx, shares, share, &body);
}

// Runs body(begin, end) over [0, count), in one contiguous share for each of at most `wanted` threads.
template <class Body>
inline void parallel(Context& ctx, i64 count, i64 wanted, const Body& body) {
  on_threads(ctx, wanted < count ? wanted : count, [&](int thread, int threads) __attribute__((noinline)) {
    if (threads == 1) body(0, count);
    else body(count * thread / threads, count * (thread + 1) / threads);
  });
}

// Hands a thread the tasks of its own contiguous share, and then steals those that its neighbours have not reached.
// Cores differ in speed, by design or because they are shared, and so may tasks.
class Tasks {
 public:
  struct alignas(64) Range {
    i64 next, end;
  };

  Tasks(Range* ranges, int own, int shares) : ranges_(ranges), at_(own), shares_(shares) {}

  // Gives -1 when none is left.
  i64 next() {
    if (shares_ == 1) return ranges_->next < ranges_->end ? ranges_->next++ : -1;
    for (; tried_ <= kNeighbours && tried_ < shares_; ++tried_, at_ = (at_ + 1) % shares_) {
      const i64 task = __atomic_fetch_add(&ranges_[at_].next, 1, __ATOMIC_RELAXED);
      if (task < ranges_[at_].end) return task;
    }
    return -1;
  }

 private:
  static constexpr int kNeighbours = 7;
  Range* ranges_;
  int at_, shares_, tried_ = 0;
};

// Runs body(tasks) on at most `wanted` threads, which between them get each task of [0, count) once.
template <class Body>
inline void share_tasks(Context& ctx, i64 count, i64 wanted, const Body& body) {
  Tasks::Range ranges[kMostThreads];
  const int shares = shares_for(ctx, wanted < count ? wanted : count);
  for (int share = 0; share < shares; ++share) ranges[share] = {count * share / shares, count * (share + 1) / shares};
  on_threads(ctx, shares, [&](int share, int) __attribute__((noinline)) { body(Tasks(ranges, share, shares)); });
}

}  // namespace npu
#endif
