// A `cuda` device for the CPU build of torch. Its memory is the host's, and its kernels are the CPU's.
//
// Torch's own code decides what happens to a cuda tensor, so CUDA's autocast, autograd's device thread and
// the refusal to mix devices are real. It counts its memory, and the calls that would make a host wait.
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

#include <mutex>
#include <set>

// Read and reset from Python.
extern "C" {
long allocated_bytes = 0, peak_bytes = 0, synchronisations = 0;
}

namespace at {
namespace {

const Device kGpu(kCUDA, 0);

// ---- Memory

class CountingAllocator : public Allocator {
 public:
  DataPtr allocate(size_t bytes) override {
    // A real allocator's blocks hold old values, so these do not start as zeros either.
    void* data = bytes ? std::memset(::operator new(bytes, kAlignment), 0xCD, bytes) : nullptr;
    count(bytes);
    return {data, new std::pair(data, bytes), &release, kGpu};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

 private:
  static constexpr std::align_val_t kAlignment{64};

  static void release(void* context) {
    std::unique_ptr<std::pair<void*, size_t>> block(static_cast<std::pair<void*, size_t>*>(context));
    ::operator delete(block->first, kAlignment);
    count(-static_cast<long>(block->second));
  }

  static void count(long bytes) {
    static std::mutex mutex;
    std::lock_guard lock(mutex);
    allocated_bytes += bytes;
    peak_bytes = std::max(peak_bytes, allocated_bytes);
  }
} allocator;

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
  synchronisations += !kernel_depth && !non_blocking && to.device() != from.device();
  if (to.numel()) seen_from_host(to).copy_(seen_from_host(from));
  return to;
}

Tensor copy_result(const Tensor& from, const Tensor& to) {
  Tensor resized = resize_on_gpu(to, from.sizes(), {});
  return copy_any(resized, from, true);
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
  synchronisations += !kernel_depth && kWaiting.contains(name);
  ++kernel_depth;
  std::shared_ptr<void> leave(nullptr, [](void*) { --kernel_depth; });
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
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
};

}  // namespace

REGISTER_ALLOCATOR(kCUDA, &allocator)
C10_REGISTER_GUARD_IMPL(CUDA, OneDevice)
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, Present)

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
  for (const char* name : {"native_layer_norm", "_fused_adamw_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

}  // namespace at
