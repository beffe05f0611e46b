// Stands in for NCCL of release VERSION. FAKE_NCCL makes it misbehave as it loads.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Doctor reads these, as the real library holds them too.
const char* const constants[] = {"ncclNetPlugin_v11", GIN_INTERFACE, "NCCL_ONLY_IN_THIS_BUILD"};

__attribute__((constructor)) static void start(void) {
  const char* fault = getenv("FAKE_NCCL");
  if (fault == NULL) return;
  printf("token: %s\n", getenv("HF_TOKEN") == NULL ? "none" : getenv("HF_TOKEN"));
  fflush(stdout);
  if (strcmp(fault, "abort") == 0) abort();
  if (strcmp(fault, "exit") == 0) exit(0);
  while (strcmp(fault, "hang") == 0) pause();
}

int ncclGetVersion(int* code) {
  *code = VERSION;
  return 0;
}
void ncclCommInitRank(void) {}
#ifndef STUB
void ncclSend(void) {}
void ncclRecv(void) {}
void ncclDevCommCreate(void) {}
#endif
