// Copies the words of its own params to `destination`. Unlike a transfer from the host, this is
// ordered on the stream, and a CUDA graph keeps its own copy.

#include "../include/scalars.cuh"

KERNEL(256, 1) upload(BY_VALUE Params params, char* destination) {
    NO_UNROLL for (int i = get_thread_index(); i < params.word_count; i += get_thread_count()) {
        store_global(destination + 4 * (params.first_word + i), params.words[i]);
    }
}
