// A CUDA runtime, cuBLAS and driver with no GPU behind them, for LD_PRELOAD.
//
// "Device" memory is host memory, and kernels do nothing. Streams, events, launch limits and the rules of stream
// capture are modelled. Only the calls that torch and Triton make are here. MOCK_GPU_COUNT sets how many cards.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int kVersion = 13000, kSmCount = 132, kDefaultSharedBytes = 48 << 10, kMostSharedBytes = 227 << 10;
constexpr size_t kMemoryBytes = 80ull << 30;
constexpr int kPinned = -1, kPageable = -2;  // where memory lies, if not on a device

// driver.py mirrors these three.
enum Kind { kTorch, kCublas, kTriton, kExtension, kCopy, kGraph };
struct Launch {
  Kind kind;
  const char* name;
  void* stream;
  dim3 grid = 1, block = 1;
  size_t shared_bytes = 0;
  int parameter_count = 0;
  const int* parameter_sizes = nullptr;
  void** parameters = nullptr;
};
struct Counts {
  std::atomic<long> launches, syncs, captures, replays, streams, allocations, allocated_bytes;
};

struct Block {
  size_t bytes;
  int place;
};

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id owner = std::this_thread::get_id();
  bool invalid = false;
  size_t nodes = 0;
};

struct Function {
  std::string name;
  std::vector<int> parameter_sizes;
  size_t allowed_shared_bytes = kDefaultSharedBytes;
};

struct State {
  std::recursive_mutex lock;
  std::map<char*, Block> memory;
  std::map<void*, Capture*> captures;                 // by stream
  std::map<void*, unsigned long long> event_capture;  // 0 for an event that was recorded outside any
  std::map<void*, size_t> graph_nodes;
  std::map<const void*, const char*> torch_kernels;
  std::string complaints;
};

// Made on first use and never destroyed: libraries call in before main() and after it.
State& state() {
  static State* const instance = new State;
  return *instance;
}
#define LOCKED std::lock_guard guard(state().lock)

Counts counts;
void (*on_launch)(const Launch*);
thread_local int current_device;
thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;
thread_local cudaError_t last_error;
thread_local bool copies_muted;
thread_local long host_reads;
thread_local void* cublas_stream;
thread_local Launch pushed_configuration;

int device_count() {
  static const char* const setting = std::getenv("MOCK_GPU_COUNT");
  return setting ? std::atoi(setting) : 1;
}

template <class Handle>
cudaError_t make_handle(Handle* handle) {
  static std::atomic<uintptr_t> next = 0x10000;
  *handle = reinterpret_cast<Handle>(next += 16);
  return cudaSuccess;
}

cudaError_t fail(cudaError_t error, const std::string& why) {
  LOCKED;
  state().complaints += why + "\n";
  return last_error = error;
}

Capture* capture_on(void* stream) {
  LOCKED;
  const auto found = state().captures.find(stream);
  return found == state().captures.end() ? nullptr : found->second;
}

cudaError_t invalidate(Capture* capture, cudaError_t error, const std::string& why) {
  capture->invalid = true;
  return fail(error, why);
}

// The rules for "potentially unsafe" calls, as cudaThreadExchangeStreamCaptureMode documents them.
cudaError_t check_unsafe_call(const std::string& call) {
  LOCKED;
  if (thread_capture_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (const auto& [stream, capture] : state().captures) {
    const bool own = capture->owner == std::this_thread::get_id();
    const bool both_global = capture->mode == cudaStreamCaptureModeGlobal && thread_capture_mode == capture->mode;
    if (own ? capture->mode != cudaStreamCaptureModeRelaxed : both_global) {
      return invalidate(capture, cudaErrorStreamCaptureUnsupported, call + " during a capture");
    }
  }
  return cudaSuccess;
}

cudaError_t enqueue(const Launch& launch) {
  const dim3 grid = launch.grid, block = launch.block;
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 ||
      block.x * block.y * block.z > 1024 || launch.shared_bytes > kMostSharedBytes) {
    return fail(cudaErrorInvalidConfiguration, std::string(launch.name) + " has an invalid launch configuration");
  }
  counts.launches++;
  if (on_launch) on_launch(&launch);  // takes Python's lock, so ours must not be held
  LOCKED;
  if (Capture* capture = capture_on(launch.stream)) {
    capture->nodes++;
    return capture->invalid ? last_error = cudaErrorStreamCaptureInvalidated : cudaSuccess;
  }
  for (const auto& [stream, capture] : state().captures) {
    if (capture->owner == std::this_thread::get_id()) state().complaints += std::string(launch.name) + " escaped a capture\n";
  }
  return cudaSuccess;
}

int place_of(const void* address) {
  LOCKED;
  auto found = state().memory.upper_bound((char*)address);
  if (found == state().memory.begin()) return kPageable;
  --found;
  return address <= found->first + found->second.bytes ? found->second.place : kPageable;
}

constexpr int kMapping = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;  // untouched pages cost nothing

cudaError_t allocate(void** address, size_t bytes, int place, const char* call) {
  if (cudaError_t error = check_unsafe_call(call)) return error;
  if (counts.allocated_bytes + bytes > kMemoryBytes) return last_error = cudaErrorMemoryAllocation;
  *address = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, kMapping, -1, 0);
  if (*address == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
  LOCKED;
  state().memory[(char*)*address] = {bytes, place};
  if (place != kPinned) counts.allocations++, counts.allocated_bytes += bytes;
  return cudaSuccess;
}

// The addresses stay reserved and unreadable, so that a later use of them is a crash and not luck.
cudaError_t release(void* address, const char* call) {
  if (!address) return cudaSuccess;
  if (cudaError_t error = check_unsafe_call(call)) return error;
  LOCKED;
  const Block block = state().memory.extract((char*)address).mapped();
  if (block.place != kPinned) counts.allocated_bytes -= block.bytes;
  mmap(address, block.bytes + 1, PROT_NONE, kMapping | MAP_FIXED, -1, 0);
  return cudaSuccess;
}

// The runtime and the driver number their attributes alike.
int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
    case cudaDevAttrReservedSharedMemoryPerBlock: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return kDefaultSharedBytes;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return kMostSharedBytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return kMostSharedBytes + 1024;
    case cudaDevAttrMultiProcessorCount: return kSmCount;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrClockRate: return 1'980'000;
    case cudaDevAttrMemoryClockRate: return 2'619'000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    default: return 0;
  }
}

// The sizes of a cubin's one kernel's parameters, from the records of its ".nv.info.NAME" section.
std::vector<int> parameter_sizes_in(const char* cubin) {
  struct Record {
    uint8_t format, attribute;
    uint16_t bytes;
  };
  struct Parameter {
    uint32_t index;
    uint16_t ordinal, offset;
    uint32_t : 18, bytes : 14;
  };
  constexpr uint8_t kHasPayload = 0x04, kParameter = 0x17;

  std::vector<int> sizes;
  if (std::memcmp(cubin, ELFMAG, SELFMAG)) return sizes;  // PTX, which torch compiles for a few ops
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header->e_shoff);
  const char* names = cubin + sections[header->e_shstrndx].sh_offset;
  for (const Elf64_Shdr* section = sections; section < sections + header->e_shnum; section++) {
    if (!std::string_view(names + section->sh_name).starts_with(".nv.info.")) continue;
    for (const char *at = cubin + section->sh_offset, *end = at + section->sh_size; at < end;) {
      const auto* record = reinterpret_cast<const Record*>(at);
      if (record->attribute == kParameter) {
        const auto* parameter = reinterpret_cast<const Parameter*>(record + 1);
        sizes.resize(std::max<size_t>(sizes.size(), parameter->ordinal + 1));
        sizes[parameter->ordinal] = parameter->bytes;
      }
      at += sizeof(Record) + (record->format == kHasPayload ? record->bytes : 0);
    }
  }
  return sizes;
}

template <class T, class Value>
cudaError_t answer(T* out, Value value) {
  if (out) *out = T(value);
  return cudaSuccess;
}

int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// clang-format off
extern "C" {

// For driver.py and arithmetic.py.

const Counts* mock_counts() { return &counts; }
void mock_on_launch(void (*callback)(const Launch*)) { on_launch = callback; }
void mock_mute_copies(bool muted) { copies_muted = muted; }
long mock_host_reads() { return host_reads; }
int mock_place_of(const void* address) { return place_of(address); }
unsigned long long mock_capture_id(void* stream) { return capture_on(stream) ? capture_on(stream)->id : 0; }
int mock_triton_launch(const char* name, unsigned blocks, void* stream) { return enqueue({kTriton, name, stream, blocks}); }
int mock_extension_launch(const char* name, unsigned blocks, int threads, int shared_bytes, void* stream) {
  return enqueue({kExtension, name, stream, blocks, threads, size_t(shared_bytes)});
}
const char* mock_take_complaints() {
  static std::string taken;
  LOCKED;
  taken.swap(state().complaints);
  state().complaints.clear();
  return taken.c_str();
}

// The runtime: kernels. nvcc's generated code calls those with two underscores.

void** __cudaRegisterFatBinary(void*) { void** handle; make_handle(&handle); return handle; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(...) {}
void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name, ...) {
  LOCKED;
  state().torch_kernels[kernel] = name;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pushed_configuration = {kTorch, "", stream, grid, block, shared_bytes};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  const Launch& pushed = pushed_configuration;
  *grid = pushed.grid, *block = pushed.block, *shared_bytes = pushed.shared_bytes, *stream = pushed.stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) { return answer(handle, kernel); }
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_bytes, cudaStream_t stream) {
  const char* name = nullptr;
  if (on_launch) {  // the look-up would add to host times
    LOCKED;
    name = state().torch_kernels[kernel];
  }
  return enqueue({kTorch, name ? name : "a torch kernel", stream, grid, block, shared_bytes});
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes, config->stream);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024, attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 2);
}

// The runtime: devices and errors.

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, device_count()); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) {
  return 0 <= device && device < device_count() ? answer(&current_device, device) : last_error = cudaErrorInvalidDevice;
}
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, kVersion); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) { return answer(value, device_attribute(attribute)); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return answer(least, 0), answer(greatest, -5); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  std::strcpy(card->name, "Mock H100");
  card->major = 9, card->multiProcessorCount = kSmCount, card->totalGlobalMem = kMemoryBytes;
  card->warpSize = card->maxBlocksPerMultiProcessor = 32, card->unifiedAddressing = 1;
  card->maxThreadsPerBlock = 1024, card->maxThreadsPerMultiProcessor = 2048;
  card->regsPerBlock = card->regsPerMultiprocessor = 65536;
  card->sharedMemPerBlock = kDefaultSharedBytes, card->sharedMemPerBlockOptin = kMostSharedBytes;
  card->sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = device_attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = device_attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = device_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { const cudaError_t error = last_error; last_error = cudaSuccess; return error; }
const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureImplicit: return "operation would make the legacy stream depend on a capturing stream";
    case cudaErrorStreamCaptureIsolation: return "dependency created on uncaptured work in another stream";
    case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    default: return "an error of the mock GPU";
  }
}
// Torch finds the driver's functions through this.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  *function = found ? found : (void*)unsupported;
  return answer(result, cudaDriverEntryPointSuccess);
}

// The runtime: memory.

cudaError_t cudaMalloc(void** address, size_t bytes) { return allocate(address, bytes, current_device, "cudaMalloc"); }
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) { return allocate(address, bytes, kPinned, "cudaHostAlloc"); }
cudaError_t cudaFree(void* address) { return release(address, "cudaFree"); }
cudaError_t cudaFreeHost(void* address) { return release(address, "cudaFreeHost"); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return answer(free, kMemoryBytes - counts.allocated_bytes), answer(total, kMemoryBytes);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const int place = place_of(address);
  *attributes = {};
  attributes->type = place == kPageable ? cudaMemoryTypeUnregistered : place == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes->device = std::max(place, 0);
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(address);
  return cudaSuccess;
}
// Copies within a device are work like a kernel's, which arithmetic.py does and host times must not hold.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (cudaError_t error = enqueue({kCopy, "memcpy", stream})) return error;
  host_reads += kind == cudaMemcpyDeviceToHost;
  if (!copies_muted && !capture_on(stream)) {
    if (kind != cudaMemcpyDeviceToDevice || bytes <= 1 << 16) std::memmove(to, from, bytes);
  } else if (kind == cudaMemcpyDeviceToHost && bytes <= 8) {
    std::memset(to, 0, bytes);  // a count that no kernel wrote
  }
  return cudaSuccess;
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (!copies_muted && !capture_on(stream) && bytes <= 1 << 16) std::memset(to, value, bytes);
  return enqueue({kCopy, "memset", stream});
}
cudaError_t cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }

// The runtime: streams and events. All work is over as soon as it is asked for.

cudaError_t cudaStreamCreate(cudaStream_t* stream) { counts.streams++; return make_handle(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Capture* capture = capture_on(stream);
  if (capture) return invalidate(capture, cudaErrorStreamCaptureUnsupported, "a sync of a capturing stream");
  return check_unsafe_call("cudaStreamSynchronize");
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { counts.syncs++; return cudaStreamQuery(stream); }
cudaError_t cudaDeviceSynchronize() {
  LOCKED;
  return cudaStreamSynchronize(state().captures.empty() ? nullptr : cudaStream_t(state().captures.begin()->first));
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return make_handle(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return make_handle(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { LOCKED; state().event_capture.erase(event); return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  LOCKED;
  return answer(&state().event_capture[event], mock_capture_id(stream));
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventQuery(cudaEvent_t event) {
  LOCKED;
  if (state().event_capture[event]) return fail(cudaErrorCapturedEvent, "a query of a captured event");
  return check_unsafe_call("cudaEventQuery");
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { counts.syncs++; return cudaEventQuery(event); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return answer(milliseconds, 20); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  LOCKED;
  if (!state().event_capture.contains(event)) return cudaSuccess;
  Capture *waiting = capture_on(stream), *awaited = nullptr;
  for (const auto& [other, capture] : state().captures) {
    if (capture->id == state().event_capture[event]) awaited = capture;
  }
  if (awaited && !stream) return invalidate(awaited, cudaErrorStreamCaptureImplicit, "the default stream waits for a capture");
  if (waiting && waiting != awaited && !flags) {
    return invalidate(waiting, cudaErrorStreamCaptureIsolation, "a capture waits for uncaptured work");
  }
  if (awaited && !waiting) state().captures[stream] = awaited;  // the stream joins it
  return cudaSuccess;
}

// The runtime: graphs.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_capture_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  LOCKED;
  if (!stream || capture_on(stream)) return fail(cudaErrorIllegalState, "a capture cannot begin on this stream");
  state().captures[stream] = new Capture{(unsigned long long)++counts.captures, mode};
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  LOCKED;
  *graph = nullptr;
  Capture* capture = capture_on(stream);
  if (!capture) return fail(cudaErrorIllegalState, "there is no capture to end");
  std::erase_if(state().captures, [&](const auto& entry) { return entry.second == capture; });
  if (capture->invalid) return last_error = cudaErrorStreamCaptureInvalidated;
  make_handle(graph);
  return answer(&state().graph_nodes[*graph], capture->nodes);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const Capture* capture = capture_on(stream);
  if (!capture) return answer(status, cudaStreamCaptureStatusNone);
  return answer(status, capture->invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  answer(id, mock_capture_id(stream)), answer(graph, capture_on(stream));
  answer(dependencies, nullptr), answer(edges, nullptr), answer(count, 0);
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) { LOCKED; return answer(count, state().graph_nodes[graph]); }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t, unsigned long long) { return make_handle(runnable); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) { counts.replays++; return enqueue({kGraph, "graph", stream}); }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return check_unsafe_call("cudaGraphExecDestroy"); }

// The driver, which Triton calls. A module is the sizes of its kernel's parameters.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return CUresult(answer(version, kVersion)); }
CUresult cuGetErrorString(CUresult error, const char** text) { return CUresult(answer(text, cudaGetErrorString(cudaError_t(error)))); }
CUresult cuDeviceGet(CUdevice* device, int index) { return CUresult(answer(device, index)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) { return CUresult(answer(value, device_attribute(attribute))); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) { *flags = 0, *active = 1; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return CUresult(answer(context, device + 1l)); }
CUresult cuCtxGetCurrent(CUcontext* context) { return cuDevicePrimaryCtxRetain(context, current_device); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(cudaGetDevice(device)); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return CUresult(answer(value, 1 << 20)); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {  // the two enums agree
  return CUresult(cudaStreamIsCapturing(stream, reinterpret_cast<cudaStreamCaptureStatus*>(status)));
}
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute, CUdeviceptr address) {
  return place_of((void*)address) == kPageable ? CUDA_ERROR_INVALID_VALUE : CUresult(answer((CUdeviceptr*)out, address));
}
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return CUresult(answer(module, new std::vector(parameter_sizes_in((const char*)image))));
}
CUresult cuModuleLoad(CUmodule* module, const char* path) {  // as Inductor's kernels come
  std::ifstream file(path, std::ios::binary);
  return cuModuleLoadData(module, std::string(std::istreambuf_iterator(file), {}).c_str());
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return CUresult(answer(function, new Function{name, *(std::vector<int>*)module}));
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  const bool threads = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, registers = attribute == CU_FUNC_ATTRIBUTE_NUM_REGS;
  return CUresult(answer(value, threads ? 1024 : registers ? 32 : 0));
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute >= CU_FUNC_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;  // one of a later CUDA
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) ((Function*)function)->allowed_shared_bytes = value;
  return CUDA_SUCCESS;
}
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters, void**) {
  const Function& function = *(Function*)handle;
  if (shared_bytes > function.allowed_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  const cudaError_t before = last_error;  // the driver's errors are not the runtime's
  const cudaError_t error = enqueue({kTriton, function.name.c_str(), stream, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                                     shared_bytes, int(function.parameter_sizes.size()), function.parameter_sizes.data(), parameters});
  last_error = before;
  return CUresult(error);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY,
                        config->blockDimZ, config->sharedMemBytes, config->hStream, parameters, extra);
}

// cuBLAS, whose functions return 0 for success.

int cublasCreate_v2(void** handle) { return make_handle(handle), check_unsafe_call("cublasCreate") != cudaSuccess; }
int cublasSetStream_v2(void*, void* stream) { return answer(&cublas_stream, stream); }
size_t cublasLtGetVersion() { return 130101; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* results, int* found) {
  std::memset(results, 0, 96);  // one cublasLtMatmulHeuristicResult_t
  return answer(found, 1);
}
#define CREATES(name) int name(void** handle) { return make_handle(handle); }
#define GIVES_ZERO(name) int name(void*, int* value) { return answer(value, 0); }
#define DOES_NOTHING(name) int name() { return 0; }
#define MULTIPLIES(name) int name() { return enqueue({kCublas, #name, cublas_stream}) ? 13 /* EXECUTION_FAILED */ : 0; }
CREATES(cublasLtCreate) CREATES(cublasLtMatmulDescCreate) CREATES(cublasLtMatmulPreferenceCreate) CREATES(cublasLtMatrixLayoutCreate)
GIVES_ZERO(cublasGetMathMode) GIVES_ZERO(cublasGetPointerMode_v2)
DOES_NOTHING(cublasDestroy_v2) DOES_NOTHING(cublasSetMathMode) DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetWorkspace_v2) DOES_NOTHING(cublasSetSmCountTarget) DOES_NOTHING(cublasLtDestroy)
DOES_NOTHING(cublasLtMatmulDescDestroy) DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceDestroy) DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DOES_NOTHING(cublasLtMatrixLayoutDestroy) DOES_NOTHING(cublasLtMatrixLayoutSetAttribute)
MULTIPLIES(cublasLtMatmul) MULTIPLIES(cublasGemmEx) MULTIPLIES(cublasGemmStridedBatchedEx) MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasSgemm_v2) MULTIPLIES(cublasSgemmStridedBatched) MULTIPLIES(cublasSgemv_v2) MULTIPLIES(cublasSdot_v2)
MULTIPLIES(cublasDgemm_v2) MULTIPLIES(cublasDgemmStridedBatched) MULTIPLIES(cublasDgemv_v2) MULTIPLIES(cublasDdot_v2)
MULTIPLIES(cublasDotEx)

}  // extern "C"
