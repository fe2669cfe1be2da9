/* Device and pinned memory, both of which are anonymous host mappings. */

typedef struct Region {
  char *start;
  size_t size;
  int device;
  struct Region *next;
} Region;
enum { PINNED = -1 };
static Region *regions;
static atomic_size_t used[64];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Count memory against a GPU, or fail if it does not have that much left. */
static int charge(int device, size_t size) {
  if (used[device] + size > total_bytes() - context_bytes()) return cudaErrorMemoryAllocation;
  used[device] += size;
  return 0;
}

/* Addresses only rise, and start on a 2 MiB boundary, so that the caching allocator breaks its ties the same way in
 * every run. */
static void *map(size_t size, int device) {
  static atomic_uintptr_t next = 0x100000000000;
  void *start = (void *)atomic_fetch_add(&next, (size + 4 * MIB - 1) / (2 * MIB) * (2 * MIB));
  mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  Region *region = malloc(sizeof *region);
  pthread_mutex_lock(&lock);
  *region = (Region){start, size, device, regions};
  regions = region;
  pthread_mutex_unlock(&lock);
  return start;
}

static Region unmap(void *start) {
  Region found = {0, 0, PINNED};
  pthread_mutex_lock(&lock);
  for (Region **at = &regions; *at; at = &(*at)->next)
    if ((*at)->start == start) {
      found = **at;
      free(*at);
      *at = found.next;
      munmap(start, found.size);
      break;
    }
  pthread_mutex_unlock(&lock);
  return found;
}

int cudaDeviceSynchronize(void);

int cudaMalloc(void **out, size_t size) {
  if (initialise()) return last_error;
  if (charge(current, size)) return fail(cudaErrorMemoryAllocation);
  *out = map(size, current);
  return 0;
}

int cudaFree(void *start) {
  Region region = unmap(start);
  if (region.device != PINNED) used[region.device] -= region.size;
  return cudaDeviceSynchronize();
}

int cudaHostAlloc(void **out, size_t size) {
  *out = map(size, PINNED);
  return initialise();
}

int cudaMallocManaged(void **out, size_t size) { return cudaHostAlloc(out, size); }

int cudaFreeHost(void *start) {
  unmap(start);
  return 0;
}

int cudaMemGetInfo(size_t *left, size_t *total) {
  *total = total_bytes();
  *left = *total - context_bytes() - used[current];
  return initialise();
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, char *address) {
  *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  pthread_mutex_lock(&lock);
  for (Region *r = regions; r; r = r->next)
    if (address >= r->start && address < r->start + r->size)
      *out = (struct cudaPointerAttributes){.type = r->device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
                                            .device = r->device == PINNED ? 0 : r->device,
                                            .devicePointer = address};
  pthread_mutex_unlock(&lock);
  return 0;
}

/* Large copies are skipped, so that large tensors touch no host memory. */
int cudaMemcpyAsync(void *to, const void *from, size_t size) {
  if (size <= real_bytes()) memmove(to, from, size);
  return 0;
}

int cudaMemcpy(void *to, const void *from, size_t size) {
  cudaMemcpyAsync(to, from, size);
  return cudaDeviceSynchronize();
}

int cudaMemcpyPeerAsync(void *to, int a, const void *from, int b, size_t size) {
  return cudaMemcpyAsync(to, from, size);
}

int cudaMemcpy2DAsync(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width, size_t height) {
  if (width * height <= real_bytes())
    for (size_t row = 0; row < height; row++) memmove(to + row * to_pitch, from + row * from_pitch, width);
  return 0;
}

int cudaMemsetAsync(void *to, int value, size_t size) {
  if (size <= real_bytes()) memset(to, value, size);
  return 0;
}

int cudaMemset(void *to, int value, size_t size) { return cudaMemsetAsync(to, value, size); }
NOTHING(cudaHostRegister)
NOTHING(cudaHostUnregister)
NOTHING(cudaMemcpyToSymbol)
NOTHING(cudaMemPrefetchAsync)

/* The calls behind expandable segments. A handle holds its size, with the GPU's index in the low bits. */
int cuMemGetAllocationGranularity(size_t *size) {
  *size = 2 * MIB;
  return 0;
}

int cuMemAddressReserve(void **out, size_t size) {
  *out = map(size, current);
  return 0;
}

int cuMemAddressFree(void *start) {
  unmap(start);
  return 0;
}

int cuMemCreate(uint64_t *handle, size_t size) {
  *handle = size | current;
  return charge(current, size);
}

int cuMemRelease(uint64_t handle) {
  used[handle & 63] -= handle & ~63ul;
  return 0;
}

int cuMemUnmap(void *start, size_t size) { return madvise(start, size, MADV_DONTNEED); }
NOTHING(cuMemMap)
NOTHING(cuMemSetAccess)
