// activation(accumulator + bias + alpha * residual), applied in registers, and the stores.

#include "../../_common/activation.h"
#include "tensors.cuh"

enum { MAX_RUN_LENGTH = 16 };

struct EpilogueArrays {
    char* destination;
    const char *bias, *residual;
    double alpha;
};

DEVICE Scalar clip(Scalar x, Scalar low, Scalar high) {
    x = is_less(x, low) ? low : x;
    return is_less(high, x) ? high : x;
}

// As `ActivationParams` in _common/epilogue.py. Every step keeps NaN. The smooth functions use
// CUDA's operators, which flush subnormal floats; that is far within their tolerance.
DEVICE Scalar apply_activation(const Params& params, Scalar x) {
    if (config.is_clipped) x = clip(x, to_scalar(params.low), to_scalar(params.high));
    switch (config.activation_kind) {
        case ACTIVATION_LEAKY_RELU:
            return is_less(x, Scalar(0)) ? multiply_add(x, to_scalar(params.slope), Scalar(-0.0))
                                         : x;
        case ACTIVATION_HARDSWISH: return x * (clip(x + 3, 0, 6) * Scalar(1.0 / 6));
        case ACTIVATION_SIGMOID: return 1 / (1 + exp(-x));
        case ACTIVATION_TANH: return tanh(x);
        case ACTIVATION_SILU: return x / (1 + exp(-x));
        case ACTIVATION_GELU: return x * Scalar(0.5) * (1 + erf(x * Scalar(0.70710678118654752)));
        default: return x;
    }
}

// Writes a thread's `count` outputs. They come in runs of config.output.vector_length scalars,
// which are adjacent along config.output.vector_axis. `locate(i, at)` sets the coordinate of
// output i, the first of a run, and returns whether that run exists.
//
// All loads precede all stores, so that they overlap although the residual may be the destination.
template <class Locate>
DEVICE void write_outputs(const Params& params, const EpilogueArrays& arrays, Scalar* outputs,
                          int count, Locate locate) {
    const int length = config.output.vector_length;
    const int axis = length > 1 ? config.output.vector_axis : AXIS_CHANNEL;
    auto add_scaled = [&](const TensorConfig& layout, const Tensor& tensor, const char* array,
                          Scalar scale, bool is_bias) {
        if (layout.format.kind == KIND_ABSENT) return;
        UNROLL for (int first = 0; first < count; first += length) {
            Coordinate at;
            bool exists = locate(first, at);
            // With a predicate that is the same for every pixel, the compiler loads a bias once.
            if (is_bias) exists = at.channel < params.group_count * params.filter_count;
            if (is_bias) at = {0, at.channel};
            const int step = !is_bias || axis == AXIS_CHANNEL;
            Scalar terms[MAX_RUN_LENGTH];
            load_run(layout, tensor, array, at, axis, step ? length : 1, terms,
                     [&](int) { return exists; });
            UNROLL for (int i = 0; i < length; i++) {
                outputs[first + i] = multiply_add(scale, terms[i * step], outputs[first + i]);
            }
        }
    };
    add_scaled(config.bias, params.bias, arrays.bias, 1, true);
    add_scaled(config.residual, params.residual, arrays.residual, to_scalar(arrays.alpha), false);
    UNROLL for (int first = 0; first < count; first += length) {
        UNROLL for (int i = first; i < first + length; i++) {
            outputs[i] = apply_activation(params, outputs[i]);
        }
        Coordinate at;
        if (!locate(first, at)) continue;
        const Format& format = config.output.format;
        const Long offset = get_byte_offset(format, get_offset(config.output, params.output, at));
        store_scalars(format, arrays.destination + offset, outputs + first, length);
    }
}

// The only epilogue of a weight gradient is accumulation.
DEVICE void write_weight(const Params& params, const EpilogueArrays& arrays,
                         const WeightCoordinate& at, Scalar gradient) {
    if (const Format& format = config.residual.format; format.kind != KIND_ABSENT) {
        const Index offset = get_weight_offset(params.weight_residual, at);
        gradient =
            add(gradient, load_scalar(format, arrays.residual + get_byte_offset(format, offset)));
    }
    const Long offset = get_byte_offset(config.weight, get_weight_offset(params.weight, at));
    store_scalars(config.weight, arrays.destination + offset, &gradient, 1);
}
