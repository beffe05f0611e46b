void nvshmemx_vendor_get_version_info(int* major, int* minor, int* patch) {
  *major = 3;
  *minor = MINOR;
  *patch = 0;
}
void nvshmem_malloc(void) {}
#if MINOR > 4
void nvshmemx_added(void) {}
void nvshmemx_later(void) {}
#endif
