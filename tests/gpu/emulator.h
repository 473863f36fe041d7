// The runtime that host builds of the kernels run on. emulator.cpp implements it.

namespace emulator {

enum { MAX_ARGUMENTS = 7 };

struct Launch {
    void (*kernel)();
    long long block_count, thread_count, shared_bytes;
    const char* params;
    long long params_bytes;
    long long arguments[MAX_ARGUMENTS];  // the bits of each pointer or double
    long long ranges[MAX_ARGUMENTS][2];  // the bytes that each array spans
    long long step_budget;         // how many more thread switches and global accesses may follow
    long long moved_bytes[2][17];  // of global memory, read and written, by the accesses' size
    char fault[200];
};

extern Launch* launch;
extern int thread;
extern long long block;
extern char* shared;

// Stops the launch, and reports the cause.
[[noreturn]] void fail(const char* cause);

// Returns whether any thread's vote is true.
bool sync_threads(int barrier, int thread_count, bool vote);

// Waits for the whole warp. `operation` then runs once, on the `record` of every lane.
void run_in_warp(void* record, void (*operation)(void* const* records));

void check_global(const char* address, int byte_count, bool is_write);
char* access_shared(unsigned address, int byte_count, bool is_write);

// An asynchronous copy fills its destination with garbage, and completes only when a thread waits
// for it. A null `source` gives zeros.
void copy_async(unsigned destination, const char* source, int byte_count);
void wait_for_copies();

void init_barrier(unsigned barrier, int arrival_count);
void arrive(unsigned barrier);
void arrive_after_copies(unsigned barrier);
void copy_bulk(unsigned destination, const char* source, int byte_count, unsigned barrier);
void wait_barrier(unsigned barrier, int parity);
void fence_async_proxy();

enum Type { TF32, FLOAT16, BFLOAT16 };

void load_matrices(unsigned* words, unsigned address, bool is_transposed);
void multiply_in_warp(Type type, float* c, const unsigned* a, const unsigned* b);

// Until the wait, a product's accumulators hold garbage and its operands have not been read.
void begin_warpgroup_products();
void multiply_in_warpgroup(Type type, int column_count, float* c, const unsigned* a,
                           unsigned long long descriptor, bool is_n_major, bool accumulates);
void wait_for_warpgroup_products();

}  // namespace emulator
