// What PyTorch lets only C++ supply for a PrivateUse1 device: memory, the current device and stream, events,
// generators and views. Kernels and graphs are in Python, which calls the C functions at the end of this file.
// Every use of torch's C++ API is a risk across releases, so nothing that Python can do belongs here.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

namespace {

constexpr auto NPU = c10::DeviceType::PrivateUse1;
constexpr int MAX_DEVICES = 16;
constexpr int POOLED_STREAMS = 32;  // Stream 0 is the default, and 1 to 32 are the pool.
constexpr int ALL_STREAMS = -1;
constexpr int POISON = 0xFF;  // NaN in every float type and -1 in every integer, so that a stray read shows.

struct Block {
  int device;
  int stream;
  size_t size;
  void* data;
  int64_t pool;

  // As in the vendor's allocator, a block serves only its own stream, and of equal ones the lowest is taken.
  bool operator<(const Block& other) const {
    return std::tie(device, stream, size, data) < std::tie(other.device, other.stream, other.size, other.data);
  }
};

struct Pool {
  int graphs = 0;
  std::set<Block> free_blocks;
};

struct State {
  std::mutex mutex;
  std::map<int64_t, Pool> graph_pools;
  Pool shared_pool;
  std::map<int64_t, int64_t> pool_of_recording;
  std::map<const char*, size_t> pinned;
  std::atomic<int64_t> recording[MAX_DEVICES][POOLED_STREAMS + 1] = {};  // 0 where a stream is not capturing.
  std::atomic<unsigned> streams_taken[MAX_DEVICES] = {};
  int64_t allocated[MAX_DEVICES] = {};
  int64_t peak[MAX_DEVICES] = {};
  int device_count = 0;
  const char* (*host_waits)(int device, int stream) = nullptr;  // Answers with an error, or with null.
};

State& state = *new State;  // Never destroyed: tensors outlive static destructors.
thread_local int current_device = 0;
thread_local int current_stream[MAX_DEVICES] = {};

int checked_index(c10::Device device) {
  int index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < state.device_count, "Invalid device npu:", index, ": the emulator has ", state.device_count);
  return index;
}

// Memory.

size_t size_class(size_t bytes) {
  size_t step = 512;
  while (step * 16 < bytes) step *= 2;
  return (bytes + step - 1) / step * step;
}

void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::lock_guard<std::mutex> lock(state.mutex);
  state.allocated[block->device] -= block->size;
  if (auto own = state.graph_pools.find(block->pool); own != state.graph_pools.end()) {
    own->second.free_blocks.insert(*block);
  } else if (state.graph_pools.empty()) {
    std::free(block->data);
  } else {
    // A graph may have captured this address. As on a card, replaying it then reads garbage and does not crash.
    std::memset(block->data, POISON, block->size);
    state.shared_pool.free_blocks.insert(*block);
  }
}

struct DeviceMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const int index = current_device, stream = current_stream[index];
    const c10::Device device(NPU, index);
    if (bytes == 0) return {nullptr, device};
    const size_t size = size_class(bytes);
    std::lock_guard<std::mutex> lock(state.mutex);
    auto capture = state.pool_of_recording.find(state.recording[index][stream]);
    const int64_t pool = capture == state.pool_of_recording.end() ? 0 : capture->second;
    auto& free_blocks = (pool ? state.graph_pools[pool] : state.shared_pool).free_blocks;
    void* data;
    auto found = free_blocks.lower_bound({index, stream, size});
    if (found != free_blocks.end() && found->device == index && found->stream == stream && found->size == size) {
      data = found->data;
      free_blocks.erase(found);
    } else {
      data = std::aligned_alloc(512, size);
      TORCH_CHECK_WITH(OutOfMemoryError, data, "NPU out of memory. Tried to allocate ", bytes, " bytes");
      std::memset(data, POISON, size);
    }
    state.allocated[index] += size;
    state.peak[index] = std::max(state.peak[index], state.allocated[index]);
    return {data, new Block{index, stream, size, data, pool}, free_block, device};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} device_memory;

void free_pinned(void* data) {
  std::lock_guard<std::mutex> lock(state.mutex);
  state.pinned.erase(static_cast<char*>(data));
  std::free(data);
}

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const size_t size = size_class(bytes + 1);
    void* data = std::aligned_alloc(512, size);
    TORCH_CHECK_WITH(OutOfMemoryError, data, "Out of pinned memory. Tried to allocate ", bytes, " bytes");
    std::lock_guard<std::mutex> lock(state.mutex);
    state.pinned[static_cast<char*>(data)] = size;
    return {data, data, free_pinned, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} pinned_memory;

// Devices, streams and events. Work is done when it is submitted, so waiting is only counted, or refused.

struct Event {
  int device;
  int stream;
  int64_t recording;
  std::chrono::steady_clock::time_point time;
};

void host_waits(int device, int stream) {
  const char* error = state.host_waits(device, stream);
  TORCH_CHECK(!error, error);
}

int take_stream(int device) { return 1 + state.streams_taken[device]++ % POOLED_STREAMS; }

c10::Stream make_stream(int device, int id) { return c10::Stream(c10::Stream::UNSAFE, c10::Device(NPU, device), id); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return NPU; }
  c10::DeviceIndex deviceCount() const noexcept override { return state.device_count; }
  c10::Device getDevice() const override { return c10::Device(NPU, current_device); }
  void setDevice(c10::Device device) const override { current_device = checked_index(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return c10::Device(NPU, std::exchange(current_device, checked_index(device)));
  }
  c10::Stream getStream(c10::Device device) const override {
    int index = checked_index(device);
    return make_stream(index, current_stream[index]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return make_stream(checked_index(device), 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    int index = checked_index(device);
    return make_stream(index, take_stream(index));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    int index = checked_index(stream.device());
    return make_stream(index, std::exchange(current_stream[index], checked_id(stream)));
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    int index = checked_index(stream.device()), id = checked_id(stream);
    *static_cast<Event*>(*event) = {index, id, state.recording[index][id], std::chrono::steady_clock::now()};
  }
  // A stream that waits for a captured event joins that capture.
  void block(void* event, const c10::Stream& stream) const override {
    if (!event) return;
    std::lock_guard<std::mutex> lock(state.mutex);
    int64_t captured_in = static_cast<Event*>(event)->recording;
    auto& own = state.recording[checked_index(stream.device())][checked_id(stream)];
    if (!own && state.pool_of_recording.count(captured_in)) own = captured_in;
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeEvent(void* event) const override {
    if (auto* recorded = static_cast<Event*>(event)) host_waits(recorded->device, recorded->stream);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    host_waits(checked_index(stream.device()), checked_id(stream));
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    host_waits(checked_index(c10::Device(NPU, index)), ALL_STREAMS);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  // Overrides a method that only newer releases of torch have.
  virtual bool isStreamCapturing(const c10::Stream& stream) const {
    return state.recording[checked_index(stream.device())][checked_id(stream)];
  }
  static int checked_id(const c10::Stream& stream) {
    TORCH_CHECK(stream.id() >= 0 && stream.id() <= POOLED_STREAMS, "Invalid npu stream ", stream.id());
    return stream.id();
  }
};

// The CPU's generator under the device's name, so that the two can trade states.
struct Generator final : at::CPUGeneratorImpl {
  explicit Generator(int index) {
    device_ = c10::Device(NPU, index);
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->set_state(*get_state());
    return copy;
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return state.device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(checked_index(c10::Device(NPU, index)));
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    const char* address = static_cast<const char*>(data);
    std::lock_guard<std::mutex> lock(state.mutex);
    auto block = state.pinned.upper_bound(address);
    if (block == state.pinned.begin()) return false;
    --block;
    return address < block->first + block->second;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    c10::DataPtr moved = device_memory.allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(moved.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(moved));
    storage.set_nbytes(bytes);
  }
};

// Operators that touch no element.

const c10::DispatchKeySet NPU_KEYS(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(c10::Device(NPU)));
  return at::detail::empty_generic(size, &device_memory, NPU_KEYS, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(device.value_or(c10::Device(NPU)));
  return at::detail::empty_strided_generic(size, stride, &device_memory, NPU_KEYS, c10::dtype_or_default(dtype));
}

// The CPU's kernels for views and resizing work on any device, and take memory from the storage's own allocator.
void as_on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::DeviceGuard guard((stack->end() - op.schema().arguments().size())->toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Lets `module.npu()` move a parameter in place, which keeps tied weights tied.
bool can_trade_data(const at::Tensor& self, const at::Tensor& from) {
  auto is_plain = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && (tensor.is_cpu() || tensor.is_privateuseone()) &&
           !tensor.key_set().has(c10::DispatchKey::Python);
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

extern "C" {

void npu_start(int device_count, const char* (*on_host_wait)(int, int)) {
  state.device_count = device_count;
  state.host_waits = on_host_wait;
  c10::SetAllocator(NPU, &device_memory);
  c10::impl::DeviceGuardImplRegistrar(NPU, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  auto library = [](c10::DispatchKey key) { return new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, 0); };
  auto* kernels = library(c10::DispatchKey::PrivateUse1);
  kernels->impl("empty.memory_format", empty);
  kernels->impl("empty_strided", empty_strided);
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
                           "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor", "is_set_to"}) {
    kernels->impl(name, torch::CppFunction::makeFromBoxedFunction<as_on_the_cpu>());
  }
  kernels->impl("_has_compatible_shallow_copy_type", can_trade_data);
  library(c10::DispatchKey::AutogradPrivateUse1)->impl("_has_compatible_shallow_copy_type", can_trade_data);
}

int64_t npu_device() { return current_device; }
void npu_set_device(int64_t device) { current_device = device; }
int64_t npu_stream(int64_t device) { return current_stream[device]; }
void npu_set_stream(int64_t device, int64_t stream) { current_stream[device] = stream; }
int64_t npu_recording(int64_t device, int64_t stream) { return state.recording[device][stream]; }
int64_t npu_allocated(int64_t device) { return state.allocated[device]; }
int64_t npu_peak(int64_t device) { return state.peak[device]; }
void npu_reset_peak(int64_t device) { state.peak[device] = state.allocated[device]; }

// Counts the bytes that graphs keep for their intermediates, which no tensor holds.
int64_t npu_pooled(int64_t device) {
  std::lock_guard<std::mutex> lock(state.mutex);
  int64_t bytes = 0;
  for (const auto& [number, pool] : state.graph_pools) {
    for (const Block& block : pool.free_blocks) bytes += block.device == device ? block.size : 0;
  }
  return bytes;
}

void npu_begin_recording(int64_t device, int64_t stream, int64_t recording, int64_t pool) {
  std::lock_guard<std::mutex> lock(state.mutex);
  state.pool_of_recording[recording] = pool;
  state.recording[device][stream] = recording;
}

void npu_end_recording(int64_t recording) {
  std::lock_guard<std::mutex> lock(state.mutex);
  state.pool_of_recording.erase(recording);
  for (auto& streams : state.recording) {
    for (auto& stream : streams) {
      if (stream == recording) stream = 0;
    }
  }
}

void npu_retain_pool(int64_t pool) {
  std::lock_guard<std::mutex> lock(state.mutex);
  ++state.graph_pools[pool].graphs;
}

void npu_release_pool(int64_t pool) {
  std::lock_guard<std::mutex> lock(state.mutex);
  if (--state.graph_pools[pool].graphs > 0) return;
  for (const Block& block : state.graph_pools[pool].free_blocks) std::memset(block.data, POISON, block.size);
  state.shared_pool.free_blocks.merge(state.graph_pools[pool].free_blocks);
  state.graph_pools.erase(pool);
  if (!state.graph_pools.empty()) return;
  for (const Block& block : state.shared_pool.free_blocks) std::free(block.data);
  state.shared_pool.free_blocks.clear();
}

// A CPU kernel may then grow an `out=` that views device memory, by moving it to memory of its own.
void npu_make_resizable(c10::StorageImpl* storage) {
  storage->set_allocator(c10::GetCPUAllocator());
  storage->set_resizable(true);
}

// Makes a 0-d tensor promote like a Python number.
void npu_mark_as_number(c10::TensorImpl* tensor) { tensor->set_wrapped_number(true); }
}
