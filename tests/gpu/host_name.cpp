// Preloaded into a rank, this gives it the host name in TEST_HOST_NAME. Namespaces would do, but the
// containers that GPUs come in seldom allow them.

#include <sys/utsname.h>

#include <cstdio>
#include <cstdlib>

extern "C" int gethostname(char* name, std::size_t size) {
  utsname system{};
  uname(&system);
  const char* const given = std::getenv("TEST_HOST_NAME");
  std::snprintf(name, size, "%s", given != nullptr ? given : system.nodename);
  return 0;
}
