// The targets under libFuzzer, which passes over arguments that start with two dashes.
// Usage: crossdock_libfuzzer --prepare=FOLDER      writes seeds to FOLDER/TARGET/, and prints each target and its runs
//        crossdock_libfuzzer --target=TARGET [LIBFUZZER_ARGUMENT...]

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "fuzz/target.hpp"

namespace crossdock::fuzz {
namespace {

const Target* chosen = nullptr;

[[noreturn]] void prepare(const std::filesystem::path& corpus) {
  for (const Target& target : allTargets()) {
    std::filesystem::create_directories(corpus / target.name);
    int number = 0;
    for (const std::string& input : target.seeds) {
      std::ofstream file(corpus / target.name / ("seed-" + std::to_string(number++)), std::ios::binary);
      check(static_cast<bool>(file << input << std::flush), "the corpus can be written");
    }
    std::printf("%s %d\n", std::string(target.name).c_str(), target.runs);
  }
  std::exit(0);
}

}  // namespace
}  // namespace crossdock::fuzz

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::string_view first = *argc > 1 ? (*argv)[1] : "";
  const std::string_view value = first.substr(first.find('=') + 1);
  if (first.starts_with("--prepare=")) crossdock::fuzz::prepare(value);
  crossdock::fuzz::chosen = &crossdock::fuzz::findTarget(value);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  crossdock::fuzz::feed(*crossdock::fuzz::chosen, {reinterpret_cast<const char*>(data), size});
  return 0;
}
