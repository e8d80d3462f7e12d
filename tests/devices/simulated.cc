// A Paddle plug-in with two devices, sim:0 and sim:1, whose memory is the host's.
//
// It has no kernels, so Paddle runs each on the CPU and copies to and fro. But tensors lie on the device, and
// placement, prefetching, the allocator and the collectives take the paths that they take on a GPU.

#include <dlfcn.h>
#include <execinfo.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <unordered_map>
#include <utility>
#include <vector>

#include "paddle/phi/backends/device_ext.h"

namespace {

constexpr size_t kDevices = 2, kIdBytes = 32, kMemory = size_t(1) << 33;
thread_local int current = 0;
std::atomic<long> reads{0};
thread_local long writes = 0;  // those of a thread that prefetches hold up no step
std::atomic<bool> counting{false}, exhausted{false}, broken{false};

// A copy on its way into or out of a CPU kernel is the simulation's own. Any other is one that a GPU would make too.
bool ForKernel() {
  thread_local std::unordered_map<void*, bool> known;  // looking an address up takes milliseconds
  void* frames[16];
  for (int index = 0, count = backtrace(frames, 16); index < count; ++index) {
    auto [entry, is_new] = known.emplace(frames[index], false);
    if (Dl_info info; is_new && dladdr(frames[index], &info) && info.dli_sname)
      for (const char* name : {"TransDataPlace", "PrepareData", "TransDataBackend"})
        entry->second |= strstr(info.dli_sname, name) != nullptr;
    if (entry->second) return true;
  }
  return false;
}

C_Status Copy(C_Device, void* to, const void* from, size_t size) {
  memcpy(to, from, size);
  return C_SUCCESS;
}

C_Status Read(C_Device device, void* to, const void* from, size_t size) {
  if ((counting || broken) && !ForKernel()) {
    if (broken) return C_INTERNAL_ERROR;
    ++reads;
  }
  return Copy(device, to, from, size);
}

C_Status Write(C_Device device, void* to, const void* from, size_t size) {
  static const bool lacks_kernels = getenv("SIM_LACKS_KERNELS");  // like a card that the wheel was not built for
  if (lacks_kernels && ForKernel()) return memset(to, 0, size), C_SUCCESS;
  if (counting && !ForKernel()) ++writes;
  return Copy(device, to, from, size);
}

// Rank 0 has a Unix socket to each other rank, and they have one to it.
struct Communicator {
  size_t rank;
  std::vector<int> peers;
};

bool Send(int peer, const void* data, size_t size) {
  for (ssize_t sent; size; size -= sent, data = static_cast<const char*>(data) + sent)
    if ((sent = send(peer, data, size, MSG_NOSIGNAL)) <= 0) return false;
  return true;
}

bool Receive(int peer, void* data, size_t size) { return !size || recv(peer, data, size, MSG_WAITALL) == ssize_t(size); }

size_t Bytes(C_DataType type) {
  switch (type) {
    case BOOL: case UINT8: case INT8: return 1;
    case INT16: case FLOAT16: case BFLOAT16: return 2;
    case INT64: case FLOAT64: return 8;
    default: return 4;
  }
}

C_Status Connect(size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* handle) {
  sockaddr_un address{AF_UNIX};
  memcpy(address.sun_path + 1, id->data, kIdBytes);  // an abstract name, which leaves no file behind
  auto* name = reinterpret_cast<sockaddr*>(&address);
  auto* communicator = new Communicator{rank, std::vector<int>(rank ? 1 : ranks - 1)};
  int own = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (rank) {
    while (connect(own, name, sizeof address)) usleep(10000);
    Send(communicator->peers[0] = own, &rank, sizeof rank);
  } else {
    if (bind(own, name, sizeof address) || listen(own, ranks)) return C_FAILED;
    for (size_t joined = 1, other; joined < ranks; ++joined) {
      int peer = accept(own, nullptr, nullptr);
      if (!Receive(peer, &other, sizeof other)) return C_FAILED;
      communicator->peers[other - 1] = peer;
    }
    close(own);
  }
  *handle = reinterpret_cast<C_CCLComm>(communicator);
  return C_SUCCESS;
}

C_Status Broadcast(void* data, size_t count, C_DataType type, size_t root, C_CCLComm handle, C_Stream) {
  auto* communicator = reinterpret_cast<Communicator*>(handle);
  if (root && communicator->rank == root && !Send(communicator->peers[0], data, count * Bytes(type))) return C_FAILED;
  if (root && !communicator->rank && !Receive(communicator->peers[root - 1], data, count * Bytes(type))) return C_FAILED;
  for (int peer : communicator->peers)
    if (!(communicator->rank ? Receive(peer, data, count * Bytes(type)) : Send(peer, data, count * Bytes(type))))
      return C_FAILED;
  return C_SUCCESS;
}

C_Status AllReduce(void* from, void* to, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm handle, C_Stream) {
  auto* communicator = reinterpret_cast<Communicator*>(handle);
  if (type != FLOAT32 || op != SUM) return C_ERROR;
  memmove(to, from, 4 * count);
  std::vector<float> theirs(count);
  for (int peer : communicator->peers) {
    if (!(communicator->rank ? Send(peer, to, 4 * count) : Receive(peer, theirs.data(), 4 * count))) return C_FAILED;
    for (size_t index = 0; index < count; ++index) static_cast<float*>(to)[index] += theirs[index];
  }
  return Broadcast(to, count, type, 0, handle, nullptr);
}

template <class... Arguments>
C_Status Nothing(Arguments...) { return C_SUCCESS; }

template <class Handle>
C_Status Create(C_Device, Handle* handle) {
  *handle = reinterpret_cast<Handle>(new char);
  return C_SUCCESS;
}

template <auto copy>
C_Status OnStream(C_Device device, C_Stream, void* to, const void* from, size_t size) {
  return copy(device, to, from, size);
}

template <class T, class V>
C_Status Set(T* place, V value) {
  *place = value;
  return C_SUCCESS;
}

}  // namespace

extern "C" {

// For the tests, through ctypes.
long sim_reads() { return counting = true, reads; }
long sim_writes() { return counting = true, writes; }
void sim_exhaust() { exhausted = true; }
void sim_break() { broken = true; }

void InitPlugin(CustomRuntimeParams* parameters) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(parameters);
  parameters->device_type = const_cast<char*>("sim");
  parameters->sub_device_type = const_cast<char*>("v1");
  C_DeviceInterface& api = *parameters->interface;
  memset(&api, 0, sizeof api);
  api.size = sizeof api;

  api.initialize = api.finalize = api.xccl_group_start = api.xccl_group_end = Nothing;
  api.init_device = api.deinit_device = api.synchronize_device = Nothing;
  api.set_device = [](C_Device device) { return Set(&current, device->id); };
  api.get_device = [](C_Device device) { return Set(&device->id, current); };
  api.get_device_count = [](size_t* count) { return Set(count, kDevices); };
  api.get_device_list = [](size_t* devices) { return Set(devices, 0), Set(devices + 1, 1); };

  api.create_stream = [](C_Device device, C_Stream* stream) {
    // What glog prints, at these levels, when Paddle first uses a card that its wheel was not built for.
    if (const char* level = getenv("GLOG_minloglevel"); getenv("SIM_WARNS") && (!level || atoi(level) < 2))
      if (static bool warned; !std::exchange(warned, true))
        fputs("W0101 00:00:00.0 1 gpu_resources.cc:96] The architecture is not compatible with Paddle installation\n"
              "W0101 00:00:00.0 1 gpu_resources.cc:119] Please NOTE: device: 0\n", stderr);
    return Create(device, stream);
  };
  api.create_event = Create;
  api.destroy_stream = api.synchronize_stream = api.query_stream = Nothing;
  api.destroy_event = api.synchronize_event = api.query_event = Nothing;
  api.record_event = api.stream_wait_event = Nothing;

  api.device_memory_allocate = [](C_Device, void** memory, size_t size) {
    return exhausted || posix_memalign(memory, 256, size) ? C_FAILED : C_SUCCESS;
  };
  api.device_memory_deallocate = [](C_Device, void* memory, size_t) { return free(memory), C_SUCCESS; };
  api.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return Set(total, kMemory), Set(free, exhausted ? 0 : kMemory);
  };
  api.device_min_chunk_size = [](C_Device, size_t* size) { return Set(size, 256); };
  api.memory_copy_h2d = Write, api.memory_copy_d2d = Copy, api.memory_copy_d2h = Read;
  api.async_memory_copy_h2d = OnStream<Write>, api.async_memory_copy_d2d = OnStream<Copy>;
  api.async_memory_copy_d2h = OnStream<Read>;

  api.xccl_get_unique_id_size = [](size_t* size) { return Set(size, kIdBytes); };
  api.xccl_get_unique_id = [](C_CCLRootId* id) {
    snprintf(static_cast<char*>(id->data), kIdBytes, "sim-%010d-%016x", getpid(), std::random_device()());
    return C_SUCCESS;
  };
  api.xccl_comm_init_rank = Connect, api.xccl_destroy_comm = Nothing;
  api.xccl_all_reduce = AllReduce, api.xccl_broadcast = Broadcast;
}

}  // extern "C"
