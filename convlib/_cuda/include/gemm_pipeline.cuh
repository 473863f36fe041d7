// A ring of shared-memory stages between producer warps and consumer warps.

#include "hardware_gemm.cuh"
#include "indices.cuh"

// Each stage has a full and an empty barrier. Every thread tracks its own position in the ring.
struct Ring {
    const RingConfig layout;
    const unsigned base = get_shared_address();
    int stage = 0, parity = 0;

    METHOD unsigned get_stage_address() const {
        return base + layout.start + stage * layout.stage_bytes;
    }
    METHOD unsigned get_full_barrier() const { return base + layout.barrier_start + 16 * stage; }
    METHOD unsigned get_empty_barrier() const { return get_full_barrier() + 8; }

    // One thread calls this before a block-wide barrier.
    METHOD void init_barriers(int producer_arrivals) const {
        UNROLL for (int i = 0; i < layout.stage_count; i++) {
            init_barrier(get_full_barrier() + 16 * i, producer_arrivals);
            init_barrier(get_empty_barrier() + 16 * i, config.consumer_warps);
        }
    }

    METHOD void advance() {
        if (++stage == layout.stage_count) stage = 0, parity ^= 1;
    }

    // The opposite parity lets the first pass through the ring proceed at once.
    METHOD void wait_until_empty() const { wait_barrier(get_empty_barrier(), parity ^ 1); }
    METHOD void wait_until_full() const { wait_barrier(get_full_barrier(), parity); }

    // A whole consumer warp calls this when it has finished reading the stage.
    METHOD void release() {
        sync_warp();
        if (get_lane() == 0) arrive(get_empty_barrier());
        advance();
    }
};
