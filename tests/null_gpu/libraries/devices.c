/* The devices, their properties, and the rule that CUDA does not survive a fork. */

static __thread int current, last_error;

/* The process that initialised CUDA, or 0 if none has. */
static pid_t owner;
static int fail(int error) { return last_error = error; }

/* As with the real driver, a process forked after initialisation cannot use it. */
static int initialise(void) {
  if (!owner) owner = getpid();
  return owner == getpid() ? 0 : fail(cudaErrorInitializationError);
}

/* Fill in the physical index of each GPU that CUDA_VISIBLE_DEVICES leaves visible, and return how many there are. */
static int visible(int *physical) {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  int count = 0;
  if (!list)
    for (; count < installed(); count++) physical[count] = count;
  for (char *end; list && *list; list = end + (*end == ',')) {
    long index = strtol(list, &end, 10);
    if (end == list || index < 0 || index >= installed()) break;
    physical[count++] = index;
  }
  return count;
}

int cudaGetDeviceCount(int *count) {
  int physical[64];
  *count = 0;
  if (initialise()) return last_error;
  *count = visible(physical);
  return *count ? 0 : fail(cudaErrorNoDevice);
}

int cudaGetDevice(int *device) {
  *device = current;
  return initialise();
}

int cudaSetDevice(int device) {
  int physical[64];
  if (device < 0 || device >= visible(physical)) return fail(cudaErrorInvalidDevice);
  current = device;
  return initialise();
}

int cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
  int physical[64], sm = capability();
  if (device >= visible(physical)) return fail(cudaErrorInvalidDevice);
  *p = (struct cudaDeviceProp){.totalGlobalMem = total_bytes(),
                               .major = sm / 10,
                               .minor = sm % 10,
                               .warpSize = 32,
                               .multiProcessorCount = sm == 80    ? 108
                                                      : sm == 90  ? 132
                                                      : sm == 100 ? 148
                                                                  : 128,
                               .maxThreadsPerBlock = 1024,
                               .maxThreadsPerMultiProcessor = sm == 75               ? 1024
                                                              : sm % 10 || sm == 120 ? 1536
                                                                                     : 2048,
                               .maxBlocksPerMultiProcessor = 32,
                               .maxThreadsDim = {1024, 1024, 64},
                               .maxGridSize = {INT32_MAX, 65535, 65535},
                               .regsPerBlock = 65536,
                               .regsPerMultiprocessor = 65536,
                               .sharedMemPerBlock = 49152,
                               .l2CacheSize = 40 * MIB,
                               .unifiedAddressing = 1,
                               .sharedMemPerBlockOptin = sm % 10    ? 101376
                                                         : sm == 80 ? 166912
                                                                    : 232448,
                               .memoryBusWidth = 5120,
                               .sharedMemPerMultiprocessor = sm % 10    ? 102400
                                                             : sm == 80 ? 167936
                                                                        : 233472,
                               .pciBusID = physical[device] + 1};
  strcpy(p->name, gpu_name());
  p->uuid.bytes[15] = physical[device];
  return initialise();
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *p, int device) { return cudaGetDeviceProperties(p, device); }

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  struct cudaDeviceProp p;
  cudaGetDeviceProperties(&p, 0);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = p.major;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = p.minor;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = p.multiProcessorCount;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      *value = p.sharedMemPerBlock;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = p.sharedMemPerBlockOptin;
      break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *value = p.sharedMemPerMultiprocessor;
      break;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      *value = p.maxThreadsPerMultiProcessor;
      break;
    case cudaDevAttrMaxThreadsPerBlock:
      *value = 1024;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = INT32_MAX;
      break;
    case cudaDevAttrWarpSize:
      *value = 32;
      break;
    default:
      *value = 0;
  }
  return 0;
}

int cudaDriverGetVersion(int *version) {
  *version = 13020;
  return 0;
}

int cudaDeviceCanAccessPeer(int *can) {
  *can = 1;
  return 0;
}

int cudaDeviceGetPCIBusId(char *id, int size, int device) {
  snprintf(id, size, "0000:%02x:00.0", device + 1);
  return 0;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return 0;
}

int cudaGetLastError(void) {
  int error = last_error;
  last_error = 0;
  return error;
}

int cudaPeekAtLastError(void) { return last_error; }
NOTHING(cudaDeviceEnablePeerAccess)
