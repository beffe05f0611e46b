// A library of the job's own, which needs CALLED from another.

void CALLED(void);
void call(void) { CALLED(); }
const char* variable(void) { return "TORCH_NCCL_HIGH_PRIORITY"; }
