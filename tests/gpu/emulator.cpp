// Runs a grid on one host thread. A block's threads are fibers that yield at barriers and warp
// operations. Each warp runs as far as it can before the next starts, in an order that alternates
// between blocks, so a missing barrier lets it meet stale data or poison. Asynchronous operations
// complete as late as the PTX manual allows.

#undef _FORTIFY_SOURCE  // It rejects a longjmp to another stack.
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <map>
#include <vector>

#include "emulator.h"

namespace emulator {

Launch* launch;
int thread;
long long block;
char* shared;

namespace {

enum { MAX_THREADS = 512, STACK_BYTES = 96 << 10, SHARED_BYTES = 228 << 10, MARGIN = 4096 };
// Large in every floating type but finite, since the kernels treat NaN specially.
enum { POISON = 0x5B };
enum State { READY, AT_WARP, AT_BARRIER, POLLING, DONE };

struct Copy {
    char* destination;
    const char* source;
    int byte_count;
};

struct Fiber {
    jmp_buf context;
    State state;
    int barrier, barrier_size, parity;
    bool vote;
    void* record;
    void (*operation)(void* const*);
    std::vector<Copy> copies;
    bool has_unfinished_copies;
    long long fence_time;
    alignas(64) char stack[STACK_BYTES];
};

struct MemoryBarrier {
    int arrival_count, pending_count, parity = 0;
    int delayed_arrival_count = 0;  // These arrivals follow `copies`.
    std::vector<Copy> copies, bulk_copies;
};

Fiber fibers[MAX_THREADS];
jmp_buf scheduler;
std::map<unsigned, MemoryBarrier> barriers;
alignas(128) char shared_storage[MARGIN + SHARED_BYTES + MARGIN];
// For each 16 bytes of shared memory, when they were last written outside the async proxy.
long long write_times[SHARED_BYTES / 16], current_time;
long long product_counts[MAX_THREADS / 32];

void yield(State state) {
    fibers[thread].state = state;
    if (!_setjmp(fibers[thread].context)) _longjmp(scheduler, 1);
}

void run_fiber() {
    for (;;) {
        yield(DONE);
        launch->kernel();
        if (fibers[thread].has_unfinished_copies) fail("a thread ended with copies in flight");
    }
}

// swapcontext makes a system call, so it only starts the fibers.
__attribute__((noinline)) void start_fiber(int index) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fibers[index].stack;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, run_fiber, 0);
    thread = index;
    if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume_fiber(int index) {
    thread = index;
    launch->step_budget--;
    if (!_setjmp(scheduler)) _longjmp(fibers[index].context, 1);
}

__attribute__((noinline)) void run_warp_operation(int first) {
    void* records[32];
    for (int lane = 0; lane < 32; lane++) {
        records[lane] = fibers[first + lane].record;
        fibers[first + lane].state = READY;
    }
    thread = first;
    if (!_setjmp(scheduler)) fibers[first].operation(records);
}

void report(const char* cause) {
    if (!launch->fault[0])
        snprintf(launch->fault, sizeof launch->fault, "%s, in block %lld", cause, block);
}

void finish_copies(std::vector<Copy>& copies, long long time) {
    for (const auto& [destination, source, byte_count] : copies) {
        source ? memcpy(destination, source, byte_count) : memset(destination, 0, byte_count);
        for (int i = 0; i < byte_count; i += 16)
            write_times[(destination + i - shared) / 16] = time;
    }
    copies.clear();
}

MemoryBarrier& get_barrier(unsigned address) {
    const auto entry = barriers.find(address);
    if (entry == barriers.end()) fail("an mbarrier that was not initialised");
    return entry->second;
}

// A phase completes only when a thread polls it and every arrival is at least under way.
bool poll_barrier(unsigned address, int parity) {
    MemoryBarrier& barrier = barriers.at(address);
    if (barrier.parity == parity && barrier.pending_count == barrier.delayed_arrival_count) {
        finish_copies(barrier.copies, ++current_time);
        finish_copies(barrier.bulk_copies, 0);
        barrier = {barrier.arrival_count, barrier.arrival_count, parity ^ 1};
    }
    return barrier.parity != parity;
}

// Runs a warp until all its lanes are blocked. Returns whether any of them ran.
bool run_warp(int first) {
    for (bool has_run = false;; has_run = true) {
        int run_count = 0, waiting_count = 0;
        for (int lane = 0; lane < 32 && !launch->fault[0]; lane++) {
            const int index = first + (block % 2 ? 31 - lane : lane);
            Fiber& fiber = fibers[index];
            if (fiber.state == READY ||
                (fiber.state == POLLING && poll_barrier(fiber.barrier, fiber.parity))) {
                resume_fiber(index);
                run_count++;
            }
            waiting_count += fiber.state == AT_WARP;
        }
        if (launch->step_budget < 0) report("out of steps");
        for (int lane = 1; lane < 32 && waiting_count == 32; lane++) {
            if (fibers[first + lane].operation != fibers[first].operation)
                report("a warp diverged");
        }
        if (launch->fault[0] || !run_count) return has_run;
        if (waiting_count == 32) run_warp_operation(first);
    }
}

bool release_barrier(int barrier) {
    std::vector<Fiber*> waiting;
    bool vote = false;
    for (Fiber* fiber = fibers; fiber < fibers + launch->thread_count; fiber++) {
        if (fiber->state == AT_BARRIER && fiber->barrier == barrier)
            waiting.push_back(fiber), vote |= fiber->vote;
    }
    if (waiting.empty() || int(waiting.size()) != waiting[0]->barrier_size) return false;
    for (Fiber* fiber : waiting) fiber->state = READY, fiber->vote = vote;
    return true;
}

void run_block() {
    const int thread_count = launch->thread_count,
              used_bytes = MARGIN + launch->shared_bytes + MARGIN;
    memset(shared_storage, POISON, used_bytes);
    memset(product_counts, 0, sizeof product_counts);
    barriers.clear();
    for (int i = 0; i < thread_count; i++) {
        fibers[i].state = READY, fibers[i].has_unfinished_copies = false, fibers[i].fence_time = 0;
        fibers[i].copies.clear();
    }
    for (bool has_progress = true; has_progress && !launch->fault[0];) {
        has_progress = release_barrier(0) | release_barrier(1);
        for (int first = 0; first < thread_count; first += 32) {
            has_progress |= run_warp(block % 2 ? thread_count - 32 - first : first);
        }
    }
    for (int i = 0; i < thread_count; i++) {
        if (fibers[i].state != DONE) report("a deadlock");
        if (product_counts[i / 32] != product_counts[i / 128 * 4]) report("a warpgroup diverged");
    }
    static const std::vector<char> untouched(MARGIN, char(POISON));
    if (memcmp(shared_storage, untouched.data(), MARGIN) ||
        memcmp(shared_storage + used_bytes - MARGIN, untouched.data(), MARGIN)) {
        report("a write outside shared memory");
    }
}

Copy start_copy(unsigned destination, const char* source, int byte_count, int alignment) {
    for (int i = 0; i < byte_count; i += alignment) {
        memset(access_shared(destination + i, alignment, true), POISON, alignment);
        if (source) check_global(source + i, alignment, false);
    }
    return {shared + destination, source, byte_count};
}

}  // namespace

void fail(const char* cause) {
    report(cause);
    _longjmp(scheduler, 1);
}

bool sync_threads(int barrier, int thread_count, bool vote) {
    Fiber& fiber = fibers[thread];
    fiber.barrier = barrier, fiber.barrier_size = thread_count, fiber.vote = vote;
    yield(AT_BARRIER);
    return fiber.vote;
}

void run_in_warp(void* record, void (*operation)(void* const*)) {
    fibers[thread].record = record, fibers[thread].operation = operation;
    yield(AT_WARP);
}

void check_global(const char* address, int byte_count, bool is_write) {
    launch->moved_bytes[is_write][byte_count] += byte_count;
    if (--launch->step_budget < 0) fail("out of steps");
    const long long start = reinterpret_cast<long long>(address);
    if (start & (byte_count - 1)) fail("a misaligned access to global memory");
    for (const auto& range : launch->ranges) {
        if (start >= range[0] && start + byte_count <= range[1]) return;
    }
    fail("an access outside the arrays");
}

char* access_shared(unsigned address, int byte_count, bool is_write) {
    if (address & (byte_count - 1)) fail("a misaligned access to shared memory");
    if (address + 0LL + byte_count > launch->shared_bytes) fail("an access outside shared memory");
    if (is_write) write_times[address / 16] = ++current_time;
    return shared + address;
}

void copy_async(unsigned destination, const char* source, int byte_count) {
    fibers[thread].copies.push_back(start_copy(destination, source, byte_count, byte_count));
    fibers[thread].has_unfinished_copies = true;
}

void wait_for_copies() {
    finish_copies(fibers[thread].copies, ++current_time);
    fibers[thread].has_unfinished_copies = false;
}

void init_barrier(unsigned barrier, int arrival_count) {
    access_shared(barrier, 8, true);
    barriers[barrier] = {arrival_count, arrival_count};
}

// An arrival after a phase's last one belongs to the next phase, which the poll starts.
static MemoryBarrier& prepare_arrival(unsigned address) {
    poll_barrier(address, get_barrier(address).parity);
    return get_barrier(address);
}

void arrive(unsigned barrier) { prepare_arrival(barrier).pending_count--; }

void arrive_after_copies(unsigned address) {
    MemoryBarrier& barrier = prepare_arrival(address);
    std::vector<Copy>& copies = fibers[thread].copies;
    barrier.copies.insert(barrier.copies.end(), copies.begin(), copies.end());
    barrier.delayed_arrival_count++;
    copies.clear();
}

void copy_bulk(unsigned destination, const char* source, int byte_count, unsigned barrier) {
    arrive(barrier);
    get_barrier(barrier).bulk_copies.push_back(start_copy(destination, source, byte_count, 16));
}

void wait_barrier(unsigned barrier, int parity) {
    get_barrier(barrier);
    fibers[thread].barrier = barrier, fibers[thread].parity = parity;
    if (!poll_barrier(barrier, parity)) yield(POLLING);
}

void fence_async_proxy() { fibers[thread].fence_time = current_time; }

#include "tensor_cores.h"

extern "C" void run_grid(Launch* grid) {
    static bool has_fibers = false;
    launch = grid;
    shared = shared_storage + MARGIN;
    for (int i = 0; !has_fibers && i < MAX_THREADS; i++) start_fiber(i);
    for (block = 0; block < launch->block_count && !launch->fault[0]; block++) {
        run_block();
        for (int i = 0; i < launch->thread_count; i++) {
            if (!warpgroup_products[i].products.empty())
                report("a product that was not waited for");
            warpgroup_products[i].products.clear(), warpgroup_products[i].has_fence = false;
        }
    }
    has_fibers = !launch->fault[0];  // A fault leaves them inside the kernel.
}

}  // namespace emulator

// The kernels' builds call these when the compiler's checks find undefined behaviour.
extern "C" void __ubsan_handle_out_of_bounds_abort(void*, void*) {
    emulator::fail("an index outside a register array");
}

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void*, void*) {
    emulator::fail("a misaligned access");
}
