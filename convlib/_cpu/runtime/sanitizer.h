/* AddressSanitizer's interface, or stubs in a build without it. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define IS_SANITIZED 1
#define poison_bytes __asan_poison_memory_region
#else
#define IS_SANITIZED 0
#define poison_bytes(start, byte_count) (void)(start)
#endif
