// Libfabric 1.17's "net" provider leaks about a kilobyte per endpoint and per connection. The pattern spares the fake
// libfabric, against which leaks of our own handles still show.
extern "C" const char* __lsan_default_suppressions() { return "leak:/libfabric.so\n"; }
