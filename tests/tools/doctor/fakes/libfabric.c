// Stands in for libfabric 2.MINOR. FAKE_FABRIC says what it lacks. A link goes on to the strict fake in LINKING.

#include <dlfcn.h>
#include <rdma/fabric.h>
#include <stdlib.h>
#include <string.h>

static int fault(const char* name) { return getenv("FAKE_FABRIC") != NULL && strcmp(getenv("FAKE_FABRIC"), name) == 0; }

uint32_t fi_version(void) { return FI_VERSION(2, MINOR); }

#define LINKING_FUNCTION(name) ((__typeof__(name)*)dlsym(dlopen(LINKING, RTLD_NOW), #name))

int fi_fabric(struct fi_fabric_attr* attr, struct fid_fabric** fabric, void* context) {
  return fault("endpoints") ? -FI_ENOSYS : LINKING_FUNCTION(fi_fabric)(attr, fabric, context);
}

void fi_freeinfo(struct fi_info* info) {}

const char* fi_strerror(int number) { return strerror(number); }

struct fi_info* fi_dupinfo(const struct fi_info* original) {
  struct fi_info* info = calloc(1, sizeof *info);
  info->fabric_attr = calloc(1, sizeof *info->fabric_attr);
  info->domain_attr = calloc(1, sizeof *info->domain_attr);
  info->ep_attr = calloc(1, sizeof *info->ep_attr);
  info->tx_attr = calloc(1, sizeof *info->tx_attr);
  return info;
}

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags, const struct fi_info* hints,
               struct fi_info** list) {
  static char* const offers[][2] = {
      {"efa", "efa-direct"}, {"efa", "efa"}, {"verbs", "IB-0xfe80"}, {"tcp", "10.0.0.0/8"}};
  if (fault("abort")) abort();
  if (hints != NULL && hints->caps != 0) {
    setenv("CROSSDOCK_FAKE_HARDWARE", hints->fabric_attr->prov_name, 1);
    return LINKING_FUNCTION(fi_getinfo)(version, node, service, flags, hints, list);
  }
  *list = NULL;
  for (int i = fault("efa") ? 2 : fault("efa-direct") ? 1 : 0; i < 4; ++i) {
    if (hints != NULL && (fault("devices") || strcmp(hints->fabric_attr->prov_name, offers[i][0]) != 0)) continue;
    struct fi_info* info = fi_dupinfo(NULL);
    info->fabric_attr->prov_name = offers[i][0];
    info->fabric_attr->name = offers[i][1];
    info->next = *list;
    *list = info;
  }
  return *list == NULL ? -FI_ENODATA : 0;
}

int fi_getparams(struct fi_param** parameters, int* count) {
  static struct fi_param only = {.name = "FI_VERBS_IFACE"};
  *parameters = &only;
  *count = 1;
  return 0;
}
