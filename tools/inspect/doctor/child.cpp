// The process in which libraries are loaded. It starts no GPU, and connects only to itself.

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <link.h>
#include <rdma/fabric.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <set>

#include "hooks/network.hpp"
#include "hooks/system.hpp"
#include "inspect/doctor/steps.hpp"

namespace crossdock::tools::doctor {
namespace {

class Answerer {
 public:
  void take(const Step& step) {
    if (step.kind == Step::Kind::kTryLink) return tryLink(step.library);
    const bool asking = step.kind == Step::Kind::kAskLibfabric;
    const int scope = asking ? RTLD_NOLOAD : step.kind == Step::Kind::kLoadGlobally ? RTLD_GLOBAL : RTLD_LOCAL;
    library_ = dlopen(step.library.c_str(), RTLD_NOW | scope);
    if (library_ == nullptr) {
      const char* cause = dlerror();
      put(Field::kError, cause == nullptr ? "it is not loaded" : cause);
    } else if (asking) {
      askLibfabric();
    } else {
      describe();
    }
    send();
  }

  void send() {
    put(Field::kEnd, "");
    if (write(kAnswerDescriptor, out_.text().data(), out_.text().size()) != std::ssize(out_.text())) _exit(1);
    out_.clear();
  }

 private:
  void put(Field field, std::string_view text) { out_.put(field).putText(text); }

  void tryLink(const std::string& family) {
    constexpr double kSeconds = 5;
    try {
      put(Field::kPath, hooks::tryLink(family, kSeconds));
    } catch (const Error& error) {
      put(Field::kError, error.what());
    }
    send();
  }

  /// Only the library's own: dlsym also finds those of the libraries that it links.
  template <typename Function>
  [[nodiscard]] Function* own(const char* name) const {
    void* symbol = dlsym(library_, name);
    Dl_info info{};
    link_map* owner = nullptr;
    if (symbol == nullptr || dladdr1(symbol, &info, reinterpret_cast<void**>(&owner), RTLD_DL_LINKMAP) == 0)
      return nullptr;
    return owner == entry() ? reinterpret_cast<Function*>(symbol) : nullptr;
  }

  [[nodiscard]] link_map* entry() const {
    link_map* found = nullptr;
    dlinfo(library_, RTLD_DI_LINKMAP, &found);
    return found;
  }

  void describe() {
    put(Field::kPath, entry()->l_name);
    const link_map* object = entry();
    while (object->l_prev != nullptr) object = object->l_prev;
    for (; object != nullptr; object = object->l_next) {
      if (objects_.insert(object->l_name).second) put(Field::kObject, object->l_name);
    }

    int major = 0, minor = 0, patch = 0;
    if (auto* nccl = own<int(int*)>("ncclGetVersion")) {
      int code = 0;
      nccl(&code);
      const int unit = code < 10000 ? 1000 : 10000;  // It gained a digit in 2.9.
      major = code / unit, minor = code % unit / 100, patch = code % 100;
    } else if (auto* nvshmem = own<void(int*, int*, int*)>("nvshmemx_vendor_get_version_info")) {
      nvshmem(&major, &minor, &patch);
    } else if (auto* libfabric = own<decltype(fi_version)>("fi_version")) {
      major = FI_MAJOR(libfabric()), minor = FI_MINOR(libfabric());
    } else if (auto* gdrcopy = own<void(int*, int*)>("gdr_runtime_get_version")) {
      gdrcopy(&major, &minor);
    }
    if (major != 0) put(Field::kVersion, fmt::format("{}.{}.{}", major, minor, patch));
  }

  /// Nothing is freed, since the process is about to end.
  void askLibfabric() {
    auto* getInfo = reinterpret_cast<decltype(&fi_getinfo)>(dlvsym(library_, "fi_getinfo", "FABRIC_1.3"));
    auto* copyInfo = reinterpret_cast<decltype(&fi_dupinfo)>(dlvsym(library_, "fi_dupinfo", "FABRIC_1.3"));
    auto* version = own<decltype(fi_version)>("fi_version");
    if (getInfo == nullptr || copyInfo == nullptr || version == nullptr)
      return put(Field::kError, "it lacks fi_getinfo@FABRIC_1.3");
    const std::uint32_t api = std::min<std::uint32_t>(version(), FI_VERSION(1, 18));
    const auto query = [&](std::uint64_t flags, const fi_info* hints) {
      fi_info* list = nullptr;
      return getInfo(api, nullptr, nullptr, flags, hints, &list) == 0 ? list : nullptr;
    };

    for (const fi_info* info = query(FI_PROV_ATTR_ONLY, nullptr); info != nullptr; info = info->next) {
      put(Field::kCompiled, textOf(info->fabric_attr->prov_name));
    }
    // By name, because other providers look up the host in DNS.
    for (const char* provider : {"efa", "verbs", "tcp", "net"}) {
      fi_info* hints = copyInfo(nullptr);
      hints->mode = hints->domain_attr->mode = ~std::uint64_t{0};
      hints->domain_attr->mr_mode = ~3;  // Every mode but the two of libfabric 1.4.
      hints->fabric_attr->prov_name = strdup(provider);
      for (const fi_info* info = query(0, hints); info != nullptr; info = info->next) {
        if (textOf(info->fabric_attr->prov_name) != provider) continue;
        put(Field::kOffer,
            fmt::format("{}\t{}\t{}", provider, textOf(info->fabric_attr->name), textOf(info->domain_attr->name)));
      }
    }
    fi_param* parameters = nullptr;
    int count = 0;
    auto* getParameters = own<decltype(fi_getparams)>("fi_getparams");
    if (getParameters == nullptr || getParameters(&parameters, &count) != 0) return;
    for (int i = 0; i < count; ++i) put(Field::kParameter, textOf(parameters[i].name));
  }

  static std::string_view textOf(const char* text) { return text == nullptr ? "" : text; }

  hooks::Encoder out_;
  void* library_ = nullptr;
  std::set<std::string> objects_;
};

}  // namespace

void serveSteps(std::span<char* const> words) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  fcntl(kAnswerDescriptor, F_SETFD, FD_CLOEXEC);
  const rlimit noCore{0, 0};
  setrlimit(RLIMIT_CORE, &noCore);
  // Whatever a library prints is held in memory.
  const rlimit mostOutput{64 << 20, 64 << 20};
  setrlimit(RLIMIT_FSIZE, &mostOutput);

  Answerer answerer;
  answerer.send();
  for (const char* word : words) {
    if (*word != '\0') answerer.take({static_cast<Step::Kind>(*word), word + 1});
  }
  _exit(0);  // The libraries' destructors are not on trial.
}

}  // namespace crossdock::tools::doctor
