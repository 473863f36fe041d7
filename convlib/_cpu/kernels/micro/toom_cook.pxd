# One-dimensional Toom-Cook transforms (Lavin and Gray, "Fast Algorithms for Convolutional Neural
# Networks", 2016). With n = m + r - 1 points, m outputs of a filter of r taps are
#
#     y = output(filter(w) / scale * input(x))         and the filter's gradient is
#     w = output(filter(y) * input(x) / scale)
#
# The points are zero, pairs +p and -p, and infinity if n is even. Let M be the monic polynomial
# whose roots are the finite points:
#
#     filter   evaluates the polynomial with the given coefficients at each point
#     output   is the transpose of filter
#     input    at point p, x dotted with the coefficients of M / (X - p); at infinity, of M
#     scale    is M'(p); at infinity, 1
#
# Every coefficient below derives from `get_interpolation_point`, and the compiler folds it to a
# constant for each n.

from libc.math cimport ldexp

from ..simd.vectors cimport *

cdef enum:
    MAX_POINTS = 8

cdef enum TransformKind:
    INPUT
    FILTER
    OUTPUT

# One loop over the lines of a transform. All strides in this file are in elements.
cdef struct TransformLoop:
    Py_ssize_t count
    Py_ssize_t source_stride
    Py_ssize_t destination_stride

# One transform along one axis, applied to every line that `loops` enumerates.
cdef struct TransformPass:
    TransformKind transform
    int points
    int coefficient_count  # coefficients that FILTER reads or OUTPUT writes
    bint has_leading_coefficient  # whether the last coefficient is the value at infinity
    bint is_scaled  # whether this transform divides by `scale`
    Py_ssize_t source_stride
    Py_ssize_t destination_stride
    TransformLoop loops[3]
    int vectors
    # NULL, or the extra point of the error check, which receives the sum of the squares of all
    # values that a subtile reads.
    scalar* squares
    Py_ssize_t squares_stride  # between subtiles
    const scalar* scales  # per lane; FILTER multiplies values by them before squaring

cdef struct SquareSum:
    vec total
    vec bits  # bitwise OR of the values, to detect that all are zero


cdef inline double get_interpolation_point(int n, int pair) noexcept nogil:
    """Return the positive point of `pair` in an `n`-point transform.

    Nearly reciprocal pairs minimize the error, and these values are exact in binary.
    """
    if n <= 4:
        return 1
    if n <= 6:
        return 1.5 if pair else 0.625
    return 1 if pair == 1 else 2 if pair else 0.5


cdef inline scalar get_inverse_scale(int n, int pair) noexcept nogil:
    """Return 1 / M'(p) for the point p of `pair`, or for p = 0 if `pair` is -1."""
    cdef double square = (
        0 if pair < 0 else get_interpolation_point(n, pair) * get_interpolation_point(n, pair)
    )
    cdef double scale = 1 if pair < 0 else 2 * square
    cdef int other_pair
    for other_pair in range((n - 1) // 2):
        if other_pair != pair:
            scale *= (
                square
                - get_interpolation_point(n, other_pair) * get_interpolation_point(n, other_pair)
            )
    return <scalar>(1 / scale)


cdef inline scalar get_point_power(int n, int pair, int exponent) noexcept nogil:
    """Return the point of `pair` raised to `exponent`, which is below 8.

    A loop here would prevent the callers' loops from unrolling.
    """
    cdef double p = get_interpolation_point(n, pair), square = p * p
    return <scalar>(
        (p if exponent & 1 else 1) * (square if exponent & 2 else 1)
        * (square * square if exponent & 4 else 1)
    )


cdef inline vec compute_polynomial_dot(const vec* x, int n, int excluded_pair) noexcept nogil:
    """Return x[0], x[2], ... dotted with the coefficients of the product of (X - p * p).

    The product runs over all pairs except `excluded_pair`, which may be -1.
    """
    cdef vec terms[MAX_POINTS]
    cdef int pair, i, pairs = (n - 1) // 2, term_count = pairs + (excluded_pair < 0)
    for i in range(term_count):
        terms[i] = x[2 * i]
    for pair in range(pairs):
        if pair != excluded_pair:
            for i in range(MAX_POINTS // 2 - 1):
                if i + 1 + pair - (0 <= excluded_pair < pair) < term_count:
                    terms[i] = mul_add(splat(-get_point_power(n, pair, 2)), terms[i], terms[i + 1])
    return terms[0]


cdef inline inline_void add_squares(
    SquareSum* squares, const vec* x, int count, vec scale
) noexcept nogil:
    cdef vec total = mul(mul(x[0], scale), mul(x[0], scale)), bits = x[0]
    cdef int i
    for i in range(1, count):
        total = mul_add(mul(x[i], scale), mul(x[i], scale), total)
        bits = bitwise_or(bits, x[i])
    squares.total = add(squares.total, total)
    squares.bits = bitwise_or(squares.bits, bits)


cdef inline inline_void transform_input_line(
    const scalar* source, scalar* destination, const TransformPass* params, int n,
    SquareSum* squares,
) noexcept nogil:
    cdef vec x[MAX_POINTS]
    cdef vec odd, even
    cdef int i, pair
    for i in range(n):
        x[i] = load(source + i * params.source_stride)
    if params.squares != NULL:
        add_squares(squares, x, n, splat(1))
    store(destination, compute_polynomial_dot(x, n, -1))
    for pair in range((n - 1) // 2):
        odd = compute_polynomial_dot(x + 1, n, pair)
        even = compute_polynomial_dot(x + 2, n, pair)
        store(
            destination + (2 * pair + 1) * params.destination_stride,
            mul_add(splat(get_point_power(n, pair, 1)), odd, even),
        )
        store(
            destination + (2 * pair + 2) * params.destination_stride,
            mul_add(splat(-get_point_power(n, pair, 1)), odd, even),
        )
    if n % 2 == 0:
        store(
            destination + (n - 1) * params.destination_stride, compute_polynomial_dot(x + 1, n, -1)
        )


cdef inline inline_void transform_filter_line(
    const scalar* source, scalar* destination, const TransformPass* params, int n, int count,
    SquareSum* squares, Py_ssize_t lane,
) noexcept nogil:
    """Evaluate `count` coefficients at `n` points. Both are compile-time constants."""
    cdef vec coefficients[MAX_POINTS]
    cdef vec odd, even, factor
    cdef int i, pair
    coefficients[1] = splat(0)
    for i in range(count):
        coefficients[i] = load(source + i * params.source_stride)
    if params.squares != NULL:
        add_squares(squares, coefficients, count, load(params.scales + lane))
    store(
        destination,
        mul(coefficients[0], splat(get_inverse_scale(n, -1))) if params.is_scaled
        else coefficients[0],
    )
    for pair in range((n - 1) // 2):
        even = coefficients[0]
        odd = coefficients[1]
        for i in range(2, count):
            if i % 2:
                odd = mul_add(splat(get_point_power(n, pair, i - 1)), coefficients[i], odd)
            else:
                even = mul_add(splat(get_point_power(n, pair, i)), coefficients[i], even)
        if params.is_scaled:
            even = mul(even, splat(get_inverse_scale(n, pair)))
        factor = splat(
            get_point_power(n, pair, 1) * (get_inverse_scale(n, pair) if params.is_scaled else 1)
        )
        store(destination + (2 * pair + 1) * params.destination_stride, mul_add(factor, odd, even))
        store(destination + (2 * pair + 2) * params.destination_stride, sub(even, mul(factor, odd)))
    if n % 2 == 0:
        store(
            destination + (n - 1) * params.destination_stride,
            coefficients[count - 1] if params.has_leading_coefficient else splat(0),
        )


cdef inline inline_void transform_output_line(
    const scalar* source, scalar* destination, const TransformPass* params, int n, int count
) noexcept nogil:
    """Reduce `n` points to `count` coefficients. Both are compile-time constants."""
    cdef vec coefficients[MAX_POINTS]
    cdef vec y, even, odd
    cdef int i, pair
    coefficients[0] = load(source)
    if params.is_scaled:
        coefficients[0] = mul(coefficients[0], splat(get_inverse_scale(n, -1)))
    for pair in range((n - 1) // 2):
        y = load(source + (2 * pair + 1) * params.source_stride)
        odd = load(source + (2 * pair + 2) * params.source_stride)
        even = add(y, odd)
        odd = sub(y, odd)
        if params.is_scaled:
            even = mul(even, splat(get_inverse_scale(n, pair)))
            odd = mul(odd, splat(get_inverse_scale(n, pair)))
        for i in range(count):
            y = odd if i % 2 else even
            if pair == 0 and i:
                coefficients[i] = mul(splat(get_point_power(n, pair, i)), y)
            else:
                coefficients[i] = mul_add(splat(get_point_power(n, pair, i)), y, coefficients[i])
    if n % 2 == 0 and params.has_leading_coefficient:
        coefficients[count - 1] = add(
            coefficients[count - 1], load(source + (n - 1) * params.source_stride)
        )
    for i in range(count):
        store(destination + i * params.destination_stride, coefficients[i])


cdef inline inline_void transform_lines(
    const scalar* source, scalar* destination, const TransformPass* shared_params,
    TransformKind transform, int n, int count,
) noexcept nogil:
    cdef TransformPass params = shared_params[0]
    cdef Py_ssize_t i, j, _k
    cdef const scalar* line_source
    cdef scalar* line_destination
    cdef Py_ssize_t vector
    cdef SquareSum squares
    cdef scalar* total
    # Lower bounds on the two sums of squares, so that their product does not underflow.
    cdef vec min_squares = splat(<scalar>ldexp(1, 2 - MAX_EXPONENT) if transform == INPUT else 1)
    if count >= n:
        return
    for i in range(params.loops[0].count):
        for j in range(params.loops[1].count):
            for vector from 0 <= vector < params.vectors * LANES by LANES:
                line_source = (
                    source + i * params.loops[0].source_stride + j * params.loops[1].source_stride
                    + vector
                )
                line_destination = (
                    destination + i * params.loops[0].destination_stride
                    + j * params.loops[1].destination_stride + vector
                )
                squares.total, squares.bits = min_squares, splat(0)
                for _k in range(params.loops[2].count):
                    if transform == INPUT:
                        transform_input_line(line_source, line_destination, &params, n, &squares)
                    elif transform == FILTER:
                        transform_filter_line(
                            line_source, line_destination, &params, n, count, &squares, vector
                        )
                    else:
                        transform_output_line(line_source, line_destination, &params, n, count)
                    line_source = <const scalar*>launder_pointer(
                        line_source + params.loops[2].source_stride
                    )
                    line_destination = <scalar*>launder_pointer(
                        line_destination + params.loops[2].destination_stride
                    )
                if transform != OUTPUT and params.squares != NULL:
                    total = params.squares + i * params.squares_stride + vector
                    squares.total = select_nonzero(squares.bits, squares.total, splat(0))
                    store(total, add(squares.total, load(total)) if j else squares.total)


cdef inline inline_void dispatch_coefficient_count(
    const scalar* source, scalar* destination, const TransformPass* params, TransformKind transform,
    int n,
) noexcept nogil:
    if params.coefficient_count == 1:
        transform_lines(source, destination, params, transform, n, 1)
    elif params.coefficient_count == 2:
        transform_lines(source, destination, params, transform, n, 2)
    elif params.coefficient_count == 3:
        transform_lines(source, destination, params, transform, n, 3)
    elif params.coefficient_count == 4:
        transform_lines(source, destination, params, transform, n, 4)
    elif params.coefficient_count == 5:
        transform_lines(source, destination, params, transform, n, 5)
    elif params.coefficient_count == 6:
        transform_lines(source, destination, params, transform, n, 6)
    else:
        transform_lines(source, destination, params, transform, n, 7)


cdef inline inline_void dispatch_transform_kind(
    const scalar* source, scalar* destination, const TransformPass* params, int n
) noexcept nogil:
    if params.transform == INPUT:
        transform_lines(source, destination, params, INPUT, n, 0)
    elif params.transform == OUTPUT:
        dispatch_coefficient_count(source, destination, params, OUTPUT, n)
    else:
        dispatch_coefficient_count(source, destination, params, FILTER, n)


cdef inline flatten_void run_transform_pass(
    const scalar* source, scalar* destination, const TransformPass* params
) noexcept nogil:
    """Run the pass that `params` describes. `source` and `destination` may be the same buffer."""
    if params.points == 4:
        dispatch_transform_kind(source, destination, params, 4)
    elif params.points == 5:
        dispatch_transform_kind(source, destination, params, 5)
    elif params.points == 6:
        dispatch_transform_kind(source, destination, params, 6)
    else:
        dispatch_transform_kind(source, destination, params, 8)
