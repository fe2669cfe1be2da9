/* NVML. A handle is the device's index plus one. It sees only this process's memory. */

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = installed();
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
  *handle = index + 1;
  return index < installed() ? 0 : 2;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, long *handle) {
  *handle = 1;
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
  unsigned long index;
  if (sscanf(uuid, "GPU-00000000-0000-0000-0000-%12lx", &index) != 1) return 6;
  return nvmlDeviceGetHandleByIndex_v2(index, handle);
}

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
  snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012lx", handle - 1);
  return 0;
}

int nvmlDeviceGetName(long handle, char *name, unsigned size) {
  snprintf(name, size, "%s", gpu_name());
  return 0;
}

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
  snprintf(version, size, "0.0");
  return 0;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cudaDriverGetVersion(version); }

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
  *major = capability() / 10;
  *minor = capability() % 10;
  return 0;
}

int nvmlDeviceGetMemoryInfo(long handle, uint64_t *info) {
  /* The fields are total, free and used. */
  info[0] = total_bytes();
  info[2] = used[current] + context_bytes();
  info[1] = info[0] - info[2];
  return 0;
}

int nvmlDeviceGetMemoryInfo_v2(long handle, uint64_t *info) {
  /* The fields are version, total, reserved, free and used. */
  nvmlDeviceGetMemoryInfo(handle, info + 2);
  info[1] = info[2];
  info[2] = 0;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(long handle, unsigned *count) {
  *count = 0;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count) {
  *count = 0;
  return 0;
}

int nvmlDeviceGetP2PStatus(long a, long b, int what, int *status) {
  *status = 0;
  return 0;
}

/* 3 is NVML_ERROR_NOT_SUPPORTED. */
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return 3; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return 3; }
int nvmlDeviceGetGpuFabricInfoV(void) { return 3; }
NOTHING(nvmlInit_v2)
NOTHING(nvmlInitWithFlags)
NOTHING(nvmlShutdown)
