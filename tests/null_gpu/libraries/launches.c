/* Streams, events, kernel launches, the driver and cuBLAS. No kernel runs. */

/* With NULLGPU_LAG=1, an event completes only when the host waits for it or for a later one. That is how a GPU looks
 * when it is far behind its host. */
typedef struct {
  long order;
  double seconds;
} Event;
static atomic_long recorded, completed;

static void complete(long order) {
  if (order > completed) completed = order;
}

int cudaEventRecord(Event *event) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *event = (Event){++recorded, now.tv_sec + now.tv_nsec * 1e-9};
  return 0;
}

int cudaEventRecordWithFlags(Event *event) { return cudaEventRecord(event); }

int cudaEventQuery(Event *event) {
  return lags && event->order > completed ? fail(cudaErrorNotReady) : 0;
}

int cudaEventSynchronize(Event *event) {
  complete(event->order);
  return 0;
}

int cudaEventElapsedTime(float *ms, Event *a, Event *b) {
  *ms = (b->seconds - a->seconds) * 1e3;
  return 0;
}

int cudaEventElapsedTime_v2(float *ms, Event *a, Event *b) { return cudaEventElapsedTime(ms, a, b); }

int cudaEventDestroy(Event *event) {
  free(event);
  return 0;
}

int cudaDeviceSynchronize(void) {
  complete(recorded);
  return 0;
}

int cudaStreamSynchronize(void) { return cudaDeviceSynchronize(); }

int cudaStreamIsCapturing(void *stream, int *status) {
  *status = 0;
  return 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status) {
  *status = 0;
  return 0;
}

int cudaStreamGetCaptureInfo_v2(void *stream, int *status) {
  *status = 0;
  return 0;
}

int cudaStreamGetPriority(void *stream, int *priority) {
  *priority = 0;
  return 0;
}

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
  function(data);
  return 0;
}

HANDLE(cudaEventCreate)
HANDLE(cudaEventCreateWithFlags)
HANDLE(cudaStreamCreate)
HANDLE(cudaStreamCreateWithFlags)
HANDLE(cudaStreamCreateWithPriority)
NOTHING(cudaStreamDestroy)
NOTHING(cudaStreamQuery)
NOTHING(cudaStreamWaitEvent)
NOTHING(cudaThreadExchangeStreamCaptureMode)

/* Kernels. */
int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  *out = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = capability(), .binaryVersion = capability()};
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) {
  *blocks = 2;
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
  *blocks = 2;
  return 0;
}

int __cudaGetKernel(void **kernel, void *function) {
  *kernel = function;
  return 0;
}

NOTHING(cudaLaunchKernel)
NOTHING(cudaLaunchKernelExC)
NOTHING(cudaLaunchCooperativeKernel)
NOTHING(__cudaLaunchKernel)
NOTHING(__cudaPushCallConfiguration)
NOTHING(__cudaPopCallConfiguration)
NOTHING(cudaFuncSetAttribute)

/* The driver. */
static int unsupported(void) { return cudaErrorNotSupported; }

int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, uint64_t flags, int *status) {
  void *found = dlsym(RTLD_DEFAULT, name);
  *out = found ? found : (void *)unsupported;
  if (status) *status = 0;
  return 0;
}

int cudaGetDriverEntryPoint(const char *name, void **out, uint64_t flags, int *status) {
  return cudaGetDriverEntryPointByVersion(name, out, 0, flags, status);
}

int cuInit(void) { return initialise(); }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }

/* Unlike the runtime's calls, this one does not initialise the driver, so it tells whether something else has. */
int cuDeviceGetCount(int *count) {
  int physical[64];
  if (owner != getpid()) return cudaErrorInitializationError; /* The driver's CUDA_ERROR_NOT_INITIALIZED is 3 too. */
  *count = visible(physical);
  return 0;
}

int cuDeviceGet(int *device, int index) {
  *device = index;
  return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = owner == getpid();
  return 0;
}

int cuCtxGetCurrent(void **context) {
  *context = &owner;
  return 0;
}

int cuGetErrorString(int error, const char **text) {
  *text = "null GPU error";
  return 0;
}

HANDLE(cuDevicePrimaryCtxRetain)
HANDLE(cuModuleLoadData)
HANDLE(cuModuleGetFunction)
NOTHING(cuCtxSetCurrent)
NOTHING(cuLaunchKernel)
NOTHING(cuLogsRegisterCallback)
NOTHING(cuLogsUnregisterCallback)

/* cuBLAS. */
int cublasGetMathMode(void *handle, int *mode) {
  *mode = 0;
  return 0;
}

int cublasGetPointerMode_v2(void *handle, int *mode) {
  *mode = 0;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *a, void *b, void *c, void *d, void *e, void *f, void *g, int wanted,
                                   void *results, int *count) {
  memset(results, 0, 96);
  *count = 1;
  return 0;
}

HANDLE(cublasCreate_v2)
HANDLE(cublasLtCreate)
NOTHING(cublasDestroy_v2)
NOTHING(cublasLtDestroy)
NOTHING(cublasSetStream_v2)
NOTHING(cublasSetWorkspace_v2)
NOTHING(cublasSetMathMode)
NOTHING(cublasSetPointerMode_v2)
NOTHING(cublasSetSmCountTarget)
NOTHING(cublasLtMatmul)
NOTHING(cublasGemmEx)
NOTHING(cublasGemmStridedBatchedEx)
NOTHING(cublasSgemmEx)
NOTHING(cublasDotEx)
NOTHING(cublasSgemm_v2)
NOTHING(cublasSgemmStridedBatched)
NOTHING(cublasSgemv_v2)
NOTHING(cublasSdot_v2)
NOTHING(cublasDgemm_v2)
NOTHING(cublasDgemmStridedBatched)
NOTHING(cublasDgemv_v2)
NOTHING(cublasDdot_v2)
NOTHING(cublasStrsm_v2)
NOTHING(cublasStrsmBatched)
NOTHING(cublasDtrsm_v2)
NOTHING(cublasDtrsmBatched)
