// A `cuda` device for the CPU build of torch. Its memory is the host's, and its kernels are the CPU's.
//
// Torch's own code decides what happens to a cuda tensor, so CUDA's autocast, autograd's device thread and
// the refusal to mix devices are real. It counts its memory, and the calls that would make a host wait.
//
// Kernels run at once, but the device behaves as if it were always behind the host: a non-blocking copy to the
// host, and the reuse of memory that NCCL has touched, happen only when the host waits for the device.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <unistd.h>

#include <deque>
#include <map>
#include <mutex>
#include <set>

// Read and reset from Python.
extern "C" {
long allocated_bytes = 0, peak_bytes = 0;
long active_bytes = 0, peak_active_bytes = 0;  // these include what is freed, and cannot yet be reused
long cached_bytes = 0;                         // the most that was active since the cache was emptied
long synchronisations = 0, uploads = 0, uploaded_bytes = 0, launches = 0;
long interpreting = 0;  // Triton's interpreter is running a kernel
}

namespace at {
namespace {

const Device kGpu(kCUDA, 0);

// ---- Work that the device has yet to do

std::recursive_mutex mutex;
auto& queued = *new std::deque<std::function<void()>>;
long finished = 0;  // how many of all that were ever queued

long enqueued() {
  std::lock_guard lock(mutex);
  return finished + queued.size();
}

void finish_until(long count) {
  std::lock_guard lock(mutex);
  while (finished < count) {
    auto work = std::move(queued.front());
    queued.pop_front();
    ++finished;
    work();
  }
}

void synchronise() {
  ++synchronisations;
  finish_until(enqueued());
}

// ---- Memory

auto& on_nccls_stream = *new std::set<void*>;

class CountingAllocator : public Allocator {
 public:
  DataPtr allocate(size_t bytes) override {
    // A real allocator's blocks hold old values, so these do not start as zeros either.
    void* data = bytes ? std::memset(::operator new(bytes, kAlignment), 0xCD, bytes) : nullptr;
    std::lock_guard lock(mutex);
    peak_bytes = std::max(peak_bytes, allocated_bytes += bytes);
    peak_active_bytes = std::max(peak_active_bytes, active_bytes += bytes);
    cached_bytes = std::max(cached_bytes, active_bytes);
    return {data, new std::pair(data, bytes), &release, kGpu};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

 private:
  static constexpr std::align_val_t kAlignment{64};

  static void release(void* context) {
    std::unique_ptr<std::pair<void*, size_t>> block(static_cast<std::pair<void*, size_t>*>(context));
    const long bytes = block->second;
    std::lock_guard lock(mutex);
    allocated_bytes -= bytes;
    if (on_nccls_stream.erase(block->first)) {
      queued.push_back([bytes] { active_bytes -= bytes; });
    } else {
      active_bytes -= bytes;
    }
    ::operator delete(block->first, kAlignment);
  }
} allocator;

// Freeing pinned memory calls CUDA, which aborts a forked process.
class PinnedAllocator : public Allocator {
 public:
  DataPtr allocate(size_t bytes) override {
    void* data = std::malloc(std::max<size_t>(bytes, 1));
    std::lock_guard lock(mutex);
    owners[data] = getpid();
    return {data, data, &release, kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

  static inline auto& owners = *new std::map<const void*, pid_t>;

 private:
  static void release(void* data) {
    std::lock_guard lock(mutex);
    if (owners.extract(data).mapped() != getpid()) std::abort();
    std::free(data);
  }
} pinned_allocator;

using Type = std::optional<ScalarType>;
using Format = std::optional<MemoryFormat>;
const DispatchKeySet kKeys(DispatchKey::CUDA);

Tensor empty_on_gpu(IntArrayRef sizes, Type type, std::optional<Layout>, std::optional<Device>,
                    std::optional<bool>, Format format) {
  return detail::empty_generic(sizes, &allocator, kKeys, dtype_or_default(type), format);
}

Tensor empty_strided_on_gpu(IntArrayRef sizes, IntArrayRef strides, Type type, std::optional<Layout>,
                            std::optional<Device>, std::optional<bool>) {
  return detail::empty_strided_generic(sizes, strides, &allocator, kKeys, dtype_or_default(type));
}

// Only the outputs of `out=` operators are resized, so the old contents need not survive.
const Tensor& resize_on_gpu(const Tensor& self, IntArrayRef sizes, Format) {
  if (self.sizes() != sizes) {
    self.unsafeGetTensorImpl()->shallow_copy_from(
        empty_on_gpu(sizes, self.scalar_type(), {}, {}, {}, {}).getIntrusivePtr());
  }
  return self;
}

// ---- Kernels

thread_local int kernel_depth = 0;  // a kernel's own copies to and from the host are no synchronisations

Tensor seen_from_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), TensorOptions(tensor.scalar_type()));
}

Tensor& copy_any(Tensor& to, const Tensor& from, bool non_blocking) {
  const bool crosses = !kernel_depth && !interpreting && to.device() != from.device();
  if (crosses && !non_blocking) synchronise();
  if (crosses && to.is_cuda()) ++uploads, uploaded_bytes += from.nbytes();
  if (!to.numel()) return to;
  if (crosses && non_blocking && to.is_cpu()) {
    Tensor target = to.tensor_data(), values = seen_from_host(from).clone();
    target.fill_(77);
    std::lock_guard lock(mutex);
    queued.push_back([target, values] { target.copy_(values); });
  } else {
    seen_from_host(to).copy_(seen_from_host(from));
  }
  return to;
}

Tensor copy_result(const Tensor& from, const Tensor& to) {
  Tensor resized = resize_on_gpu(to, from.sizes(), {});
  return copy_any(resized, from, true);
}

auto& generator = *new std::optional<Generator>;  // the device's own

void swap_generators() {
  Generator host = detail::getDefaultCPUGenerator();
  Tensor state = host.get_state();
  host.set_state(generator->get_state());
  generator->set_state(state);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> kWaiting = {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero"};
  const std::string& name = op.schema().name();
  const bool takes_host_indices = name.find("index") != std::string::npos;
  for (const IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    std::vector<Tensor> tensors;
    if (argument.isTensor()) tensors = {argument.toTensor()};
    if (argument.isTensorList()) tensors = argument.toTensorVector();
    for (const Tensor& tensor : tensors) {
      const bool stray = tensor.defined() && tensor.is_cpu() && tensor.dim() > 0;
      TORCH_CHECK(takes_host_indices || !stray, name, " got tensors on both cuda:0 and cpu");
    }
  }
  if (!kernel_depth && kWaiting.contains(name)) synchronise();
  launches += !kernel_depth;
  const bool draws = !kernel_depth && op.hasTag(Tag::nondeterministic_seeded);
  ++kernel_depth;
  if (draws) swap_generators();
  std::shared_ptr<void> leave(nullptr, [draws](void*) {
    if (draws) swap_generators();
    --kernel_depth;
  });
  native::cpu_fallback(op, stack);
}

// ---- The device and its one stream

class OneDevice : public c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return kGpu; }
  Device exchangeDevice(Device) const override { return kGpu; }
  Stream getDefaultStream(Device) const override { return stream(); }
  Stream getStream(Device) const noexcept override { return stream(); }
  Stream exchangeStream(Stream) const noexcept override { return stream(); }
  static Stream stream() { return Stream(Stream::DEFAULT, kGpu); }
};

struct Present : CUDAHooksInterface {
  explicit Present(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(mutex);
    return PinnedAllocator::owners.contains(data);
  }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
};

}  // namespace

REGISTER_ALLOCATOR(kCUDA, &allocator)
C10_REGISTER_GUARD_IMPL(CUDA, OneDevice)
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, Present)

TORCH_LIBRARY(mock_cuda, library) {
  library.def("enqueued() -> int", []() -> int64_t { return enqueued(); });
  library.def("finish_until(int count) -> ()", [](int64_t count) { finish_until(count); });
  library.def("draw_from(Generator? own) -> ()", [](std::optional<Generator> own) { generator = own; });
  library.def("record_stream(int address) -> ()", [](int64_t address) {
    std::lock_guard lock(mutex);
    on_nccls_stream.insert(reinterpret_cast<void*>(address));
  });
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty_on_gpu);
  library.impl("empty_strided", empty_strided_on_gpu);
  library.impl("resize_", resize_on_gpu);
  library.impl("copy_", copy_any);
  library.impl("_copy_from_and_resize", copy_result);
  // Views must share memory, so they cannot go through the host.
  library.impl("view", native::view);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
  library.impl("set_.source_Storage", native::set_);
  library.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
  // These have generic kernels, which would be chosen before the fallback and call what is not there.
  for (const char* name : {"native_layer_norm", "_fused_adamw_", "_foreach_norm.Scalar", "_foreach_mul_.Tensor",
                           "_foreach_div_.Scalar"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

}  // namespace at
