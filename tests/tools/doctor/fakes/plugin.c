// Stands in for NCCL's network plugin. BANNER is a message that it would log.

const char* const constants[] = {BANNER,
#ifdef WITHOUT_GDRCOPY
                                 "GDRCopy support not available at compile time"
#endif
};

const int ncclNetPlugin_v11 = 0;
#ifndef WITHOUT_GIN
const int ncclGinPlugin_v13 = 0;
#endif
