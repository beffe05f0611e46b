// The process in which libraries are loaded. It starts no GPU, and connects only to itself.

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <link.h>
#include <rdma/fabric.h>
#include <sys/resource.h>

#include <cstring>
#include <set>

#include "crossdock/error.hpp"
#include "hooks/network.hpp"
#include "inspect/doctor/steps.hpp"

namespace crossdock::tools::doctor {
namespace {

/// Without a field, it ends the record.
void put(std::string_view field = "", std::string_view text = "") {
  const std::string entry = field.empty() ? "" : fmt::format("{}={}", field, text);
  if (write(kAnswerDescriptor, entry.c_str(), entry.size() + 1) < 0) _exit(1);
}

std::string_view orEmpty(const char* text) { return text == nullptr ? "" : text; }

link_map* entryOf(void* library) {
  link_map* entry = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, &entry);
  return entry;
}

/// Only the library's own: dlsym also finds those of the libraries that it links.
template <typename Function>
Function* own(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  Dl_info info{};
  link_map* owner = nullptr;
  dladdr1(symbol, &info, reinterpret_cast<void**>(&owner), RTLD_DL_LINKMAP);
  return owner == entryOf(library) ? reinterpret_cast<Function*>(symbol) : nullptr;
}

void describeLibrary(void* library) {
  static std::set<std::string> told;
  put("path", entryOf(library)->l_name);
  for (const link_map* object = entryOf(dlopen(nullptr, RTLD_LAZY)); object != nullptr; object = object->l_next) {
    if (told.insert(object->l_name).second) put("object", object->l_name);
  }

  int major = 0, minor = 0, patch = 0;
  if (auto* nccl = own<int(int*)>(library, "ncclGetVersion")) {
    int code = 0;
    nccl(&code);
    const int unit = code < 10000 ? 1000 : 10000;  // It gained a digit in 2.9.
    major = code / unit, minor = code % unit / 100, patch = code % 100;
  } else if (auto* nvshmem = own<void(int*, int*, int*)>(library, "nvshmemx_vendor_get_version_info")) {
    nvshmem(&major, &minor, &patch);
  } else if (auto* libfabric = own<decltype(fi_version)>(library, "fi_version")) {
    major = FI_MAJOR(libfabric()), minor = FI_MINOR(libfabric());
  } else if (auto* gdrcopy = own<void(int*, int*)>(library, "gdr_runtime_get_version")) {
    gdrcopy(&major, &minor);
  }
  if (major != 0) put("version", fmt::format("{}.{}.{}", major, minor, patch));
}

/// Nothing is freed, since the process is about to end.
void askLibfabric(void* library) {
  auto* getInfo = reinterpret_cast<decltype(&fi_getinfo)>(dlvsym(library, "fi_getinfo", "FABRIC_1.3"));
  auto* copyInfo = reinterpret_cast<decltype(&fi_dupinfo)>(dlvsym(library, "fi_dupinfo", "FABRIC_1.3"));
  auto* version = own<decltype(fi_version)>(library, "fi_version");
  if (getInfo == nullptr || copyInfo == nullptr || version == nullptr)
    return put("error", "it lacks fi_getinfo@FABRIC_1.3");
  const std::uint32_t api = std::min<std::uint32_t>(version(), FI_VERSION(1, 18));
  const auto query = [&](std::uint64_t flags, const fi_info* hints) {
    fi_info* list = nullptr;
    return getInfo(api, nullptr, nullptr, flags, hints, &list) == 0 ? list : nullptr;
  };

  for (const fi_info* info = query(FI_PROV_ATTR_ONLY, nullptr); info != nullptr; info = info->next) {
    put("compiled", orEmpty(info->fabric_attr->prov_name));
  }
  // By name, because other providers look up the host in DNS.
  for (const char* provider : {"efa", "verbs", "tcp", "net"}) {
    fi_info* hints = copyInfo(nullptr);
    hints->mode = hints->domain_attr->mode = ~std::uint64_t{0};
    hints->domain_attr->mr_mode = ~3;  // Every mode but the two of libfabric 1.4.
    hints->fabric_attr->prov_name = strdup(provider);
    for (const fi_info* info = query(0, hints); info != nullptr; info = info->next) {
      if (orEmpty(info->fabric_attr->prov_name) != provider) continue;
      put("offer", orEmpty(info->fabric_attr->name) == "efa-direct" ? "efa-direct" : provider);
    }
  }
  fi_param* parameters = nullptr;
  int count = 0;
  auto* getParameters = own<decltype(fi_getparams)>(library, "fi_getparams");
  if (getParameters == nullptr || getParameters(&parameters, &count) != 0) return;
  for (int i = 0; i < count; ++i) put("variable", orEmpty(parameters[i].name));
}

void takeStep(std::string_view action, const std::string& subject) try {
  constexpr double kTrialSeconds = 5;
  if (action == "try") return put("path", hooks::tryLink(subject, kTrialSeconds));
  const int scope = action == "ask" ? RTLD_NOLOAD : action == "load-globally" ? RTLD_GLOBAL : RTLD_LOCAL;
  void* library = dlopen(subject.c_str(), RTLD_NOW | scope);
  if (library == nullptr) return put("error", action == "ask" ? "it is not loaded" : orEmpty(dlerror()));
  (action == "ask" ? askLibfabric : describeLibrary)(library);
} catch (const Error& error) {
  put("error", error.what());
}

}  // namespace

void serveSteps(std::span<char* const> steps) {
  fcntl(kAnswerDescriptor, F_SETFD, FD_CLOEXEC);
  const rlimit noCore{0, 0};
  setrlimit(RLIMIT_CORE, &noCore);
  put();
  for (const std::string step : steps) {
    takeStep(step.substr(0, step.find('=')), step.substr(step.find('=') + 1));
    put();
  }
  _exit(0);  // The libraries' destructors are not on trial.
}

}  // namespace crossdock::tools::doctor
