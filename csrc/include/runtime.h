// What a region needs around its kernels: the services of the process, scratch memory and a way to report a fault.
#ifndef NPU_RUNTIME_H
#define NPU_RUNTIME_H

extern "C" void* malloc(__SIZE_TYPE__) noexcept;
extern "C" void free(void*) noexcept;
extern "C" int madvise(void*, __SIZE_TYPE__, int) noexcept;

namespace npu {

typedef __INT64_TYPE__ i64;

constexpr int kSpareBlocks = 64, kWorkers = 255, kWorkerBlocks = 8;

// One per process, filled in by runtime/host/native.py. The thread calls are those of torch's own OpenMP library,
// so kernels share its pool whichever compiler built them. They are null where torch has none.
// Artifacts are built against this layout, so fields may only be added at its end.
struct Services {
  void (*fork_join)(void (*)(void*), void*, unsigned threads, unsigned flags);  // for artifacts of version 1
  int (*thread_id)();
  int (*thread_count)();  // likewise
  void* spare[kSpareBlocks];  // heap blocks kept between calls, so that their pages stay mapped
  // Python's own calls, with which a long loop lets signal handlers run, and the exception that one raised.
  int (*lock_python)();
  void (*unlock_python)(int);
  int (*run_signal_handlers)();
  void (*fetch_exception)(void**, void**, void**);
  void* exception[3];
  void (*mark)(const char* kernel);  // tells torch's profiler that a kernel begins, or with null that it has ended
  i64 cache_bytes;  // of the processor's last-level cache; 0 if that is unknown
  void (*start_region)(void (*)(void*), void*, unsigned threads);  // the caller goes on, as thread 0
  void (*end_region)();
  i64 spinning_threads;  // how many may spin while they wait, without keeping another from a core
  void* worker_spare[kWorkers][kWorkerBlocks];  // as `spare`, for each thread after the first
};

// Values of Context::fault. Positive ones number the checks of the plan, from 1.
constexpr int kNoMemory = -1;
constexpr int kInterrupted = -2;

class Team;

// One per call.
struct Context {
  Services* services;
  int threads;
  int fault;
  Team* team;  // if null, each parallel loop has a team of its own

  void fail(int code) { __atomic_store_n(&fault, code, __ATOMIC_RELAXED); }
};

// How a region runs a kernel.
#define NPU_RUN(kernel, ...)                    \
  if (profiling) ctx.services->mark(#kernel);   \
  kernel(__VA_ARGS__);                          \
  if (profiling) ctx.services->mark(nullptr);   \
  if (ctx.fault) return ctx.fault

// Uninitialised memory, aligned to 64 bytes, for the life of this object. Small requests use the stack.
// Where there is none to be had, `data` is null and the context holds the fault.
class Scratch {
 public:
  char* data;

  __attribute__((always_inline)) Scratch(Context& ctx, i64 bytes) : data(local_) {
    if (bytes > i64(sizeof local_)) borrow(ctx, bytes);
  }
  __attribute__((always_inline)) ~Scratch() {
    if (block_) give_back();
  }
  Scratch(const Scratch&) = delete;

 private:
  i64* block_ = nullptr;  // its first word is its capacity
  void** slot_ = nullptr;
  alignas(64) char local_[16384];

  static i64* taken() { return reinterpret_cast<i64*>(1); }

  // A block returns to the slot that it came from, so the same request meets the same block at the next call.
  __attribute__((noinline)) void borrow(Context& ctx, i64 bytes) {
    Services& services = *ctx.services;
    const int worker = services.thread_id ? services.thread_id() : 0;
    const bool has_own = worker > 0 && worker <= kWorkers;
    void** const slots = has_own ? services.worker_spare[worker - 1] : services.spare;
    for (int k = 0; !slot_ && k < (has_own ? kWorkerBlocks : kSpareBlocks); ++k) {
      i64* const held = static_cast<i64*>(__atomic_exchange_n(slots + k, taken(), __ATOMIC_ACQUIRE));
      if (held != taken()) block_ = held, slot_ = slots + k;
    }
    if (!block_ || *block_ < bytes) {
      free(block_);
      block_ = static_cast<i64*>(malloc(bytes + 128));
      if (!block_) {
        give_back();
        data = nullptr;
        return ctx.fail(kNoMemory);
      }
#ifdef __linux__
      // Huge pages spare the faults and TLB misses of a large arena. 14 is MADV_HUGEPAGE.
      if (bytes >= 4 << 20) madvise(reinterpret_cast<void*>(reinterpret_cast<i64>(block_) / 4096 * 4096), bytes, 14);
#endif
      *block_ = bytes;
    }
    data = reinterpret_cast<char*>((reinterpret_cast<__UINTPTR_TYPE__>(block_) + 127) / 64 * 64);
  }

  __attribute__((noinline)) void give_back() {
    if (slot_) __atomic_store_n(slot_, block_, __ATOMIC_RELEASE);
    else free(block_);
  }
};

}  // namespace npu
#endif
